// Ties the charts, the tree and the panel to one chosen step and entry.
const SHAPES = { identical: "m-.8 -.8h1.6v1.6h-1.6z", close: "m-2.4 0a2.4 2.4 0 1 0 4.8 0a2.4 2.4 0 1 0 -4.8 0", different: "m0 -3l3 5.4h-6z", missing: "m0 -3l3 3l-3 3l-3 -3z", unchecked: "m-2.3 -2.3h4.6v4.6h-4.6z" };
SHAPES.extra = SHAPES.missing;
const ranked = data.views.some((view) => view.rank);
const viewName = (view) => `step ${view.step}${ranked ? `, rank ${view.rank}` : ""}`;
const [order, steps] = ["order", "steps"].map((id) => byId(id).querySelector("svg"));
const marks = order.appendChild(svg("g", {}));
const ring = order.appendChild(svg("circle", { class: "chosen", r: 6.5 }));
const cursor = steps.appendChild(svg("path", { class: "cursor" }));
const tree = new Tree(byId("tree"), showEntry);
const leadRow = data.lead && data.views[data.lead[0]].rows.find((row) => row.at === data.lead[1]);
let view;

function height(error) {
  const [low, high, gap] = data.scale;
  const decades = !error ? low - gap : typeof error === "number" ? Math.min(Math.max(Math.log10(error), low), high) : high + gap;
  return place(data.axes.order.y, decades);
}

const point = (row) => [place(data.axes.order.x, row.at), height(row.y)];

function drawMarks() {
  const paths = new Map();
  let limit = "";
  for (const row of view.rows) {
    const [x, y] = point(row).map((value) => value.toFixed(1));
    paths.set(row.status, (paths.get(row.status) ?? new Set()).add(`M${x} ${y}${SHAPES[row.status]}`));
    const allowed = row.figures?.[4] ?? data.rtol;
    if (allowed) limit += limit ? `H${x}V${height(allowed)}` : `M${data.axes.order.x[2]} ${height(allowed)}`;
  }
  marks.replaceChildren(
    svg("path", { class: "limit", d: limit && `${limit}H${data.axes.order.x[3]}` }),
    ...[...paths].map(([status, shapes]) => svg("path", { class: `marks ${status}`, d: [...shapes].join("") })),
  );
  const { x, y } = data.axes.steps;
  cursor.setAttribute("d", `M${place(x, view.step)} ${y[2]}V${y[3]}`);
}

function filter() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const rows = view.rows.filter((row) => {
    const text = `${label(row)} ${row.model ?? ""}.${row.name} ${row.type ?? ""} ${row.status}`.toLowerCase();
    return words.every((word) => text.includes(word)) && !(byId("only").checked && row.status === "identical");
  });
  tree.load(rows, words.length > 0);
  byId("matches").textContent = `${whole(rows.length)} of ${whole(view.rows.length)} listed entries in ${viewName(view)}`;
  return rows;
}

function showEntry(row) {
  const [cx, cy] = point(row);
  fill(ring, { cx, cy }, []);
  byId("detail").replaceChildren(...detail(view, row));
}

// Without a row, stay with the chosen entry if this step has it too.
function show(number, row) {
  const before = tree.chosen;
  view = data.views[number];
  byId("view").value = number;
  if (row) {
    byId("search").value = "";
    byId("only").checked &&= row.status !== "identical";
  }
  row ??= view.rows.find((other) => before && ["kind", "model", "name", "call"].every((key) => other[key] === before[key]));
  row ??= view.rows.find((other) => other.status !== "identical") ?? view.rows[0];
  drawMarks();
  filter();
  tree.reveal(row);
  showEntry(row);
}

function nearest(event, chart, items, distance) {
  const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(chart.getScreenCTM().inverse());
  const distances = items.map((item) => distance(item, at));
  return distances.reduce((best, value, number) => (value < distances[best] ? number : best), 0);
}

function pointedRow(event) {
  return view.rows[nearest(event, order, view.rows, (row, at) => Math.hypot(point(row)[0] - at.x, point(row)[1] - at.y))];
}

tree.lead = data.blamed ? leadRow : null;
byId("view").append(...data.views.map((one, number) => html("option", { value: number }, viewName(one))));
byId("view").addEventListener("change", () => show(Number(byId("view").value)));
byId("search").addEventListener("input", filter);
byId("only").addEventListener("change", filter);
byId("search").addEventListener("keydown", (event) => {
  if (!["Enter", "ArrowDown"].includes(event.key)) return;
  event.preventDefault();
  const rows = filter();
  const row = rows.find((other) => other.status !== "identical") ?? rows[0];
  if (row) tree.reveal(row), showEntry(row);
  byId("tree").querySelector("[tabindex='0']")?.focus();
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === byId("search") || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  byId("search").focus();
});
order.addEventListener("click", (event) => show(data.views.indexOf(view), pointedRow(event)));
order.addEventListener("mouseleave", () => (byId("pointed").textContent = ""));
order.addEventListener("mousemove", (event) => {
  const row = pointedRow(event);
  byId("pointed").textContent = `${label(row)}: ${row.how ?? row.status}`;
});
steps.addEventListener("click", (event) => {
  show(nearest(event, steps, data.views, (one, at) => Math.abs(place(data.axes.steps.x, one.step) - at.x) + (one.rank !== view.rank) / 100));
});
byId("to-lead")?.addEventListener("click", () => {
  show(data.lead[0], leadRow);
  byId("explorer").scrollIntoView();
  byId("tree").querySelector("[aria-selected=true]").focus({ preventScroll: true });
});
show(data.lead?.[0] ?? 0, leadRow);
