// The two charts of errors: along one step's entries, and from step to step.
const SHAPES = { identical: "m-.8 -.8h1.6v1.6h-1.6z", close: "m-2.6 0a2.6 2.6 0 1 0 5.2 0a2.6 2.6 0 1 0 -5.2 0", different: "m0 -3.3l3.3 6h-6.6z", missing: "m0 -3.3l3.3 3.3l-3.3 3.3l-3.3 -3.3z", unchecked: "m-2.4 -2.4h4.8v4.8h-4.8z" };
SHAPES.extra = SHAPES.missing;
const GROUP_SHAPES = [SHAPES.close, SHAPES.missing, SHAPES.unchecked, "m0 3.3l3.3 -6h-6.6z", SHAPES.different];
const CHART_HEIGHT = 230;

// Whole decades that hold the errors. Zero and what has no figure get a row each, where they occur.
function errorAxis(errors) {
  const decades = errors.filter((error) => typeof error === "number" && error > 0).map(Math.log10);
  const [least, most] = decades.length ? [Math.min, Math.max].map((pick) => decades.reduce((one, other) => pick(one, other))) : [-7, 0];
  const low = Math.min(Math.max(Math.floor(least), -18), 7);
  const high = Math.max(Math.min(Math.ceil(most), 8), low + 1);
  const gap = (high - low) / 5.5;
  const ticks = [];
  for (let decade = high; decade >= low; decade -= Math.ceil((high - low) / 6)) ticks.push([decade, figure(Number(`1e${decade}`))]);
  const [zero, noFigure] = [errors.includes(0), errors.some((error) => typeof error === "string")];
  if (zero) ticks.push([low - gap, "0"]);
  if (noFigure) ticks.push([high + gap, "no figure"]);
  const of = (error) => (!error ? low - gap : typeof error === "number" ? Math.min(Math.max(Math.log10(error), low), high) : high + gap);
  return { low: low - gap * (zero + 0.4), high: high + gap * (noFigure + 0.4), ticks, title: "relative error", of };
}

function nearest(items, distance) {
  const distances = items.map(distance);
  return items[distances.reduce((best, value, number) => (value < distances[best] ? number : best), 0)];
}

// Puts a chart into a figure. `pointed` gives the item at a place, `describe` its text.
function mount(id, chart, pointed, describe, choose) {
  const readout = byId(id).querySelector(".readout");
  const item = (event) => pointed(chart.pointer(event));
  onPointer(chart.node, (event) => (readout.textContent = describe(item(event))), () => (readout.textContent = ""));
  chart.node.addEventListener("click", (event) => choose(item(event)));
  byId(id).querySelector("svg").replaceWith(chart.node);
}

// Returns a function that marks the chosen row.
function drawOrder(view, choose) {
  const width = byId("order").clientWidth;
  if (!width) return () => {};
  const limitOf = (row) => row.figures?.[4] ?? data.rtol;
  const axis = errorAxis(view.rows.flatMap((row) => [row.y ?? 0, limitOf(row) || null]));
  const chart = frame(width, CHART_HEIGHT, countAxis(0, view.entries - 1, width, "entry, in execution order"), axis);
  const point = (row) => [chart.x(row.at), chart.y(axis.of(row.y))];
  const paths = new Map();
  let limit = "";
  for (const row of view.rows) {
    const [x, y] = point(row).map((value) => value.toFixed(1));
    paths.set(row.status, (paths.get(row.status) ?? new Set()).add(`M${x} ${y}${SHAPES[row.status]}`));
    const allowed = limitOf(row) && chart.y(axis.of(limitOf(row)));
    if (allowed) limit += limit ? `H${x}V${allowed}` : `M${chart.box.left} ${allowed}`;
  }
  const ring = svg("circle", { class: "chosen", r: 7 });
  const marks = [...paths].map(([status, shapes]) => svg("path", { class: `marks ${status}`, d: [...shapes].join("") }));
  chart.node.append(svg("path", { class: "limit", d: limit && `${limit}H${chart.box.right}` }), ...marks, ring);
  byId("dashed").hidden = !limit;
  const pointed = (at) => nearest(view.rows, (row) => Math.hypot(point(row)[0] - at.x, point(row)[1] - at.y));
  mount("order", chart, pointed, (row) => `${label(row)}: ${row.how ?? row.status}`, choose);
  return (row) => fill(ring, { cx: point(row)[0], cy: point(row)[1] }, []);
}

function describeColumn({ steps: [first, last], equal, noFigure, errors }) {
  const figures = errors.flatMap((error, group) => (error === null ? [] : `${data.steps.groups[group]} ${figure(error)}`));
  const parts = [...figures, equal && "no difference", noFigure && "a finding with no figure"].filter(Boolean);
  return `${first === last ? `Step ${first}` : `Steps ${first} to ${last}`}: ${parts.join(", ") || "only what was set aside as noise"}`;
}

// A line passes over steps where its group has no figure, and ends at one with no difference.
// The loss gets marks alone: where it is close it leaves no finding, and a line would invent one.
function drawSteps(view, choose) {
  const { columns, groups } = data.steps;
  const width = byId("steps").clientWidth;
  if (!width) return;
  const axis = errorAxis(columns.flatMap((column) => [...column.errors, column.equal ? 0 : null, column.noFigure ? "none" : null]));
  const [first, last] = [columns[0].steps[0], columns.at(-1).steps[1]];
  const chart = frame(width, CHART_HEIGHT, countAxis(first, last, width, "step"), axis);
  const at = (column, error) => `${chart.x(column.at).toFixed(1)} ${chart.y(axis.of(error)).toFixed(1)}`;
  const sparse = columns.length <= 40;
  const legend = [];
  const series = (kind, name, shape, stretches, errorOf) => {
    const drawn = stretches.filter((stretch) => stretch.length);
    if (!drawn.length) return;
    const line = kind === "loss" ? [] : drawn.map((stretch) => `M${stretch.map((column) => at(column, errorOf(column))).join("L")}`);
    const marked = drawn.flatMap((stretch) => (sparse || !line.length ? stretch : [stretch[0], stretch.at(-1)]));
    const marks = marked.map((column) => `M${at(column, errorOf(column))}${shape}`);
    chart.node.append(svg("path", { class: `line ${kind}`, d: line.join("") }), svg("path", { class: `marks ${kind}`, d: marks.join("") }));
    if (name) legend.push(html("span", { class: `key ${kind}` }, name));
  };
  const stretches = (ends, holds) => {
    const found = [[]];
    for (const column of columns) ends(column) ? found.push([]) : holds(column) && found.at(-1).push(column);
    return found;
  };
  const within = (step) => first <= step && step <= last;
  if (within(view.step)) chart.node.append(svg("path", { class: "cursor", d: `M${chart.x(view.step)} ${chart.box.top}V${chart.box.bottom}` }));
  series("identical", "", SHAPES.close, stretches((column) => !column.equal, () => true), () => 0);
  series("unnumbered", "", SHAPES.missing, stretches((column) => !column.noFigure, () => true), () => "none");
  groups.forEach((name, n) => series(name, name === "loss" ? "loss, where not close" : name, GROUP_SHAPES[n], stretches((column) => column.equal, (column) => column.errors[n] !== null), (column) => column.errors[n]));
  const held = [...new Set(data.views.map((one) => one.step))].filter(within);
  if (held.length < data.steps.shared) {
    chart.node.append(svg("path", { class: "held", d: held.map((step) => `M${chart.x(step)} ${chart.box.bottom}v-5`).join("") }));
    legend.push(html("span", { class: "key held" }, "can be opened"));
  }
  byId("legend").replaceChildren(...legend);
  mount("steps", chart, (place) => nearest(columns, (column) => Math.abs(chart.x(column.at) - place.x)), describeColumn, choose);
}
