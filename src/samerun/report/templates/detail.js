// The panel for the chosen entry.
function table(header, rows) {
  const line = ([first, ...rest]) => html("tr", {}, html("th", { scope: "row" }, first), rest.map((cell) => html("td", { class: "number" }, cell)));
  const titles = header.map((title, number) => html("th", { class: number ? "number" : "" }, title));
  return html("div", { class: "wide" }, html("table", {}, header.length > 0 && html("thead", {}, html("tr", {}, titles)), html("tbody", {}, rows.map(line))));
}

const titled = (title, ...parts) => html("figure", {}, html("h4", {}, title), ...parts);
const remark = (text) => html("p", { class: "muted" }, text);

function errors(row) {
  const [l2, worst, absolute, cosine, limit, mismatches] = row.figures;
  const lines = [
    [row.estimated ? "Relative error, estimated" : "Relative error (L2)", figure(l2, 3)],
    ["Limit for the whole tensor", figure(limit)],
    ["Worst over largest magnitude", figure(worst, 3)],
    ["Largest absolute error", figure(absolute, 3)],
    ["Cosine", figure(cosine, 7)],
    ["Mismatched elements", mismatches === null ? "" : whole(mismatches)],
  ].filter(([, value]) => value !== "");
  return lines.length > 0 && titled("Error", table([], lines));
}

function statistics(row) {
  const sides = row.c ? [row.r, row.c] : [row.r];
  const lines = ["Holds", "Lowest", "Highest", "L2 norm", "Not finite"]
    .map((name, number) => [name, ...sides.map((side) => figure(side[number], number === 4 ? 15 : 6))])
    .filter(([, ...cells]) => cells.some((cell) => cell !== ""));
  return titled("Statistics", table(["", ...(row.c ? ["Reference", "Candidate"] : ["Both runs"])], lines));
}

function histogram({ histogram: counts, equal, nonfinite }, width) {
  const [low, high, perDecade] = data.bins;
  const top = Math.max(Math.ceil(Math.log10(Math.max(...counts, 1))), 1);
  const ticks = (from, to, stride, text) => Array.from({ length: Math.floor((to - from) / stride) + 1 }, (_, n) => [from + n * stride, text(Number(`1e${from + n * stride}`))]);
  const across = { low, high, ticks: ticks(low, high, 3, figure), title: "error over the largest magnitude" };
  const chart = frame(width, 172, across, { low: -0.4, high: top, ticks: ticks(0, top, Math.ceil(top / 5), (n) => (n < 1e4 ? whole(n) : `1e${Math.log10(n)}`)), title: "elements" });
  counts.forEach((count, bin) => {
    if (!count) return;
    const [left, right] = [bin, bin + 1].map((edge) => chart.x(low + edge / perDecade));
    const y = chart.y(Math.log10(count));
    chart.node.append(svg("rect", { class: "bars", x: left + 0.5, y, width: right - left - 1, height: chart.box.bottom - y }, svg("title", {}, `${whole(count)} elements`)));
  });
  const lost = nonfinite ? ` NaN or infinity on one side: ${whole(nonfinite)}.` : "";
  return titled("How large the errors are", chart.node, remark(`Equal elements: ${whole(equal)}.${lost}`));
}

function images({ sources, sample, heat }, width) {
  const shown = ["Reference", "Candidate"].map((name, n) => html("div", {}, html("img", { src: sources[n], alt: name }), remark(name)));
  const tall = Math.min(Math.max(((width - 50) * heat.size[0]) / heat.size[1], 40), 200);
  return html(
    "div",
    { class: "pair" },
    titled(sample === null ? "As an image" : `Image ${sample}, which has the worst element`, html("div", { class: "images" }, shown)),
    titled("Its error, by pixel", ...heatMap(heat, width, tall, "column")),
  );
}

function detail(view, row, room) {
  // The place of its histogram and heat map, or else why it has none.
  const place = view.details[row.at];
  const shown = typeof place === "number" ? data.details[place] : null;
  const width = room >= 604 ? (room - 24) / 2 : room;
  const worst = shown?.worst ?? (row.index?.length ? [[row.index, ...row.values, row.figures[2]]] : []);
  const where = [row.kind.replace("_", " "), row.type, row.model, viewName(view)].filter(Boolean).join(" \u00b7 ");
  const how = row.how && `: ${row.how}${row.noise ? ", set aside as rounding noise" : row.doubt ? ", too near the limit to clear or to blame" : ""}`;
  return [
    html("h3", {}, label(row)),
    html("p", {}, html("span", { class: `status ${row.status}` }, row.status), how),
    remark(where),
    row.alias && html("p", { class: "muted" }, "In the candidate, it is ", html("code", {}, row.alias)),
    row.index?.length === 0 && html("p", {}, `Value: ${row.values.join(" \u2192 ")}`),
    typeof place === "string" && html("p", { id: "no-heat-map", class: "muted" }, `No heat map: ${data.reasons[place]}`),
    shown?.images && images(shown.images, width),
    shown && html("div", { class: "pair" }, histogram(shown, width), titled("Where they are", ...heatMap(shown.heat, width, Math.min(Math.max(shown.heat.size[0] * 14, 28), 128)))),
    html("div", { class: "pair" }, row.figures && errors(row), statistics(row)),
    worst.length > 0 && titled("Worst elements", table(["Index", "Reference", "Candidate", "Error"], worst.map(([at, r, c, error]) => [index(at), r, c, figure(error, 3)]))),
  ].filter(Boolean);
}
