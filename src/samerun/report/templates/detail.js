// The panel for the chosen entry.
function table(header, rows) {
  const line = ([first, ...rest]) => html("tr", {}, html("th", { scope: "row" }, first), rest.map((cell) => html("td", { class: "number" }, cell)));
  const titles = header.map((title, number) => html("th", { class: number ? "number" : "" }, title));
  return html("div", { class: "wide" }, html("table", {}, header.length > 0 && html("thead", {}, html("tr", {}, titles)), html("tbody", {}, rows.map(line))));
}

const titled = (title, ...parts) => html("figure", {}, html("h4", {}, title), ...parts);
const remark = (text) => html("p", { class: "muted" }, text);
const index = (numbers) => `[${numbers.join(", ")}]`;

function errors(row) {
  const [l2, worst, absolute, cosine, limit, mismatches] = row.figures;
  const lines = [
    [row.estimated ? "Relative error, estimated" : "Relative error (L2)", figure(l2, 3)],
    ["Worst over largest magnitude", figure(worst, 3)],
    ["Limit", figure(limit)],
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

function histogram(closeUp) {
  const chart = byId("histogram").content.querySelector("svg").cloneNode(true);
  const { x, y } = data.axes.histogram;
  const [lowest, perDecade] = data.bins;
  closeUp.histogram.forEach((count, bin) => {
    if (!count) return;
    const [left, right] = [bin, bin + 1].map((edge) => place(x, lowest + edge / perDecade));
    const top = place(y, Math.log10(count));
    const bar = svg("rect", { class: "bars", x: left + 0.5, y: top, width: right - left - 1, height: y[2] - top });
    bar.append(fill(svg("title", {}), {}, [`${whole(count)} elements`]));
    chart.append(bar);
  });
  const lost = closeUp.nonfinite ? ` NaN or infinity on one side: ${whole(closeUp.nonfinite)}.` : "";
  return titled("How large the errors are", chart, remark(`Equal elements: ${whole(closeUp.equal)}.${lost}`));
}

function heatMap({ heat, largest, cell, cells, shape, nonfinite }) {
  const height = Math.min(Math.max(cells[0] * 12, 28), 128);
  const rows = shape.length > 1 ? `Down: ${shape.slice(0, -1).join(" \u00d7 ")} rows. ` : "";
  const pooled = cell[0] * cell[1] > 1 ? ` A cell is the worst of ${cell[0]} by ${cell[1]}.` : "";
  const ramp = html("div", { class: "ramp muted" }, figure(largest / 10 ** data.heat.decades), html("img", { src: data.heat.bar, alt: "" }), figure(largest));
  return titled(
    "Where they are",
    html("img", { src: heat, alt: "Heat map of the error", style: `height: ${height}px` }),
    largest > 0 && ramp,
    remark(`${rows}Across: the last axis, of ${shape.at(-1)}.${pooled} Blank is equal${nonfinite ? ", and pink is not finite" : ""}.`),
  );
}

function images(sources) {
  const shown = ["Reference", "Candidate", "Error"].map((name, n) => html("div", {}, html("img", { src: sources[n], alt: name }), remark(name)));
  return titled("The image with the worst element", html("div", { class: "images" }, shown));
}

function detail(view, row) {
  const closeUp = data.closeUps[view.closeUps[row.at]];
  const worst = closeUp?.worst ?? (row.index ? [[row.index, ...row.values, row.figures[2]]] : []);
  const where = [row.kind.replace("_", " "), row.type, row.model, viewName(view)].filter(Boolean).join(" \u00b7 ");
  const how = row.how && `: ${row.how}${row.noise ? ", set aside as rounding noise" : ""}`;
  return [
    html("h3", {}, label(row)),
    html("p", {}, html("span", { class: `status ${row.status}` }, row.status), how),
    remark(where),
    closeUp?.images && images(closeUp.images),
    closeUp && html("div", { class: "pair" }, histogram(closeUp), heatMap(closeUp)),
    html("div", { class: "pair" }, row.figures && errors(row), statistics(row)),
    worst.length > 0 && titled("Worst elements", table(["Index", "Reference", "Candidate", "Error"], worst.map(([at, r, c, error]) => [index(at), r, c, figure(error, 3)]))),
    row.estimated && remark("Only digests were kept, so there are no elements to show."),
  ].filter(Boolean);
}
