// Strings from the overview are only ever placed, never evaluated.
#let overview = json(bytes(sys.inputs.overview))
#let (muted, rule, blue) = (rgb("#59636e"), 0.4pt + rgb("#d8dee4"), rgb("#0072b2"))

#set document(title: "samerun: " + overview.title, date: none)
#set page(paper: "a4", margin: (x: 18mm, y: 20mm), numbering: "1")
#set text(font: "Libertinus Serif", size: 10pt, ligatures: false)
#set table(stroke: (_, y) => if y > 0 { (top: rule) }, inset: (left: 0pt, right: 7pt, y: 3pt))
#show heading.where(level: 1): set block(above: 22pt, below: 10pt)
#show heading.where(level: 2): set block(above: 16pt, below: 8pt)

// A long word gets break points, which take no room and add no character to the text.
#let long-word = regex("\S{30,}")
#let piece = regex("[^._/-]{1,16}[._/-]?|[._/-]")
#let breakable(string, long: long-word) = if string.contains(long) {
  show long: word => word.text.matches(piece).map(found => box(found.text)).join()
  string
} else { string }
#let narrow = breakable.with(long: regex("\S{20,}"))
#let mono(body) = text(font: "DejaVu Sans Mono", size: 7.2pt, body)
#let quiet(body) = text(fill: muted, body)
#let span((string, anchor)) = if anchor == none { breakable(string) } else {
  link(label(anchor), text(fill: blue, breakable(string)))
}
#let grouped(number) = str(number).clusters().rev().chunks(3).map(c => c.rev().join()).rev().join(",")
#let titles(..names) = table.header(..names.pos().map(quiet))
#let drawing(svg, ..options) = image(bytes(svg), format: "svg", ..options)

#let object(one, width, titled: true) = {
  [#block(above: 13pt, below: 3pt, sticky: true, if titled {
    mono(strong(breakable(one.id)))
    linebreak()
    quiet(text(8pt, breakable(one.type) + if one.approximate { ", approximate" }))
  })#label(one.anchor)]
  block(above: 0pt, grid(
    columns: (width, 100% - width),
    inset: (right: 7pt, y: 2.5pt),
    stroke: (top: rule),
    ..one.rows.map(((name, spans)) => (mono(quiet(narrow(name))), mono(spans.map(span).join()))).flatten(),
  ))
  if one.used_by != () {
    block(above: 3pt, text(8pt, quiet("Used by ") + one.used_by.map(span).join(", ")))
  }
}

#quiet[samerun report]
#block(above: 8pt, below: 14pt, text(20pt, weight: "bold", breakable(overview.title)))
#table(columns: (30%, 70%), ..overview.facts.map(((name, value)) => (quiet(breakable(name)), breakable(value))).flatten())
#for note in overview.not_recorded + overview.notes { par(quiet(breakable(note))) }
#outline(title: "Contents", depth: 2)

#let numbers(title, curves) = if curves != () {
  heading(title)
  grid(columns: (1fr, 1fr), align: bottom, gutter: 12pt, ..curves.filter(c => c.svg != none).map(curve => block(breakable: false, {
    [#strong(breakable(curve.name))#if curve.anchor != none { label(curve.anchor) }]
    linebreak()
    quiet(text(8.5pt, breakable(curve.caption)))
    block(above: 3pt, drawing(curve.svg, width: 100%))
  })))
  table(columns: (40%, 60%), ..curves.filter(c => c.svg == none).map(c => (breakable(c.name), c.caption)).flatten())
}
#numbers("Training", overview.training)
#numbers("Logged numbers", overview.curves)

#if overview.models != () { heading[Models] }
#for model in overview.models {
  if model.diagrams != () {
    heading(level: 2, "Data flow of " + breakable(model.name))
    block(sticky: true, quiet(text(9pt, overview.legend)))
    grid(columns: (1fr, 1fr, 1fr), column-gutter: 6pt, row-gutter: 16pt, ..model.diagrams.map(diagram => block(breakable: false, {
      block(below: 5pt, text(8.5pt, strong(breakable(diagram.title)) + if diagram.alike > 0 { linebreak() + quiet[and #diagram.alike more like it] }))
      drawing(diagram.svg, width: 100%)
    })))
  }
  heading(level: 2, "Layers of " + breakable(model.name))
  set text(8pt)
  table(
    columns: (32%, 17%, 12%, 12%, 17%, 10%),
    align: (x, _) => if x == 5 { right } else { left },
    titles("Layer", "Type", "Input", "Output", "Weights", "Parameters"),
    ..model.layers.map(layer => (
      pad(left: calc.min(layer.depth, 8) * 3pt, mono(span(layer.name))),
      narrow(layer.type), layer.input, layer.output, quiet(narrow(layer.weights)),
      if layer.parameters > 0 { grouped(layer.parameters) } else { "" },
    )).flatten(),
  )
}

#if overview.lineages != () { heading[Data splits] }
#for chain in overview.lineages {
  block(sticky: true, above: 12pt, below: 4pt, strong(breakable(chain.last().at(0).at(0))))
  set text(9pt)
  table(
    columns: (28%, 20%, 9%, 8%, 17%, 18%),
    titles("Dataset", "Share of the one above", "Samples", "Seed", "Stratified by", "Hash of the indices"),
    ..chain.map(((dataset, share, length, seed, stratify, indices)) => (
      mono(span(dataset)), breakable(share), length, seed, [#stratify.map(span).join()], mono(indices),
    )).flatten(),
  )
}

#if overview.groups != () {
  pagebreak(weak: true)
  heading[Objects]
  quiet(text(9pt)[Each is as samerun first saw it. An approximate table shows an object's attributes, not what its constructor was given.])
  columns(2, gutter: 16pt, for (title, tables) in overview.groups {
    heading(level: 2, title)
    if title in overview.about { block(sticky: true, quiet(text(8.5pt, overview.about.at(title)))) }
    for one in tables { object(one, 42%) }
  })
}

#if overview.environment != none {
  heading[Environment]
  object(overview.environment, 38%, titled: false)
}
