// Ties the charts, the tree, the panel and the address to one chosen step and entry.
const ranked = data.views.some((view) => view.rank);
const viewName = (view) => `step ${view.step}${ranked ? `, rank ${view.rank}` : ""}`;
const leadView = data.views[data.lead?.[0] ?? 0];
const leadRow = data.lead && leadView.rows.find((row) => row.at === data.lead[1]);
const tree = new Tree(byId("tree"), (row) => (showEntry(row), remember(), bringPanelIntoSight()));
let view, markOnChart, shownAddress;

// Returns the best matches. The tree lists them first.
function filter() {
  const quality = matcher(byId("search").value);
  const rows = view.rows.filter((row) => !(byId("only").checked && row.status === "identical"));
  const matches = new Map(rows.map((row) => [row, quality(row)]).filter(([, found]) => found >= 0));
  tree.load(matches, byId("search").value.trim() !== "");
  byId("matches").textContent = `${whole(matches.size)} of ${whole(view.rows.length)} listed entries in ${viewName(view)}`;
  const best = [...matches.values()].reduce((one, other) => Math.min(one, other), Infinity);
  return rows.filter((row) => matches.get(row) === best);
}

function drawCharts() {
  markOnChart = drawOrder(view, (row) => (show(view, row), remember(), bringPanelIntoSight()));
  drawSteps(view, (column) => {
    const inside = (one) => column.steps[0] <= one.step && one.step <= column.steps[1];
    const near = viewNear(column.at, view.rank);
    show(near);
    remember();
    if (!inside(near)) sayLeftOut(column.at);
  });
}

function showEntry(row) {
  tree.chosen = row;
  markOnChart(row);
  byId("notice").textContent = "";
  byId("detail").replaceChildren(...detail(view, row, byId("detail").clientWidth));
}

// Without a row, stay with the chosen entry if this step has it too.
function show(next, row) {
  const before = tree.chosen;
  view = next;
  byId("view").value = data.views.indexOf(view);
  if (row) {
    byId("search").value = "";
    byId("only").checked &&= row.status !== "identical";
  }
  row ??= view.rows.find((other) => before && ["kind", "model", "name", "call"].every((key) => other[key] === before[key]));
  row ??= view.rows.find((other) => other.status !== "identical") ?? view.rows[0];
  drawCharts();
  filter();
  tree.reveal(row);
  showEntry(row);
}

function sayLeftOut(step) {
  const column = data.steps.columns.find(({ steps }) => steps[0] <= step && step <= steps[1]);
  const known = column ? ` ${describeColumn(column)}.` : "";
  byId("notice").textContent = `This page does not hold the entries of step ${step}, so it shows ${viewName(view)}, the nearest.${known}`;
}

function bringPanelIntoSight() {
  const { top, height } = byId("detail").getBoundingClientRect();
  const below = top + Math.min(height, innerHeight / 3) - innerHeight;
  if (top < 0 || below > 0) scrollBy(0, top < 0 ? top - 12 : below);
}

function remember() {
  location.hash = shownAddress = addressOf(view, tree.chosen);
}

// Returns whether the address chooses anything. One such as #setup leaves the choice as it is.
function follow() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const names = fields.has("module") || fields.has("entry");
  shownAddress = location.hash;
  if (!names && !fields.has("step")) {
    if (!view || !location.hash) (tree.chosen = null), show(leadView, leadRow);
    return false;
  }
  const step = Number(fields.get("step") ?? leadView.step);
  const near = viewNear(step, Number(fields.get("rank")));
  const row = names ? addressedRow(near, fields) : near === leadView ? leadRow : null;
  show(near, row);
  if (near.step !== step) sayLeftOut(fields.has("step") && Number.isFinite(step) ? step : fields.get("step"));
  else if (names && !row) byId("notice").textContent = `This page lists no ${fields.get("entry") ?? fields.get("module")} in ${viewName(view)}.`;
  return true;
}

tree.lead = data.blamed ? leadRow : null;
byId("view").append(...data.views.map((one, number) => html("option", { value: number }, viewName(one))));
byId("view").addEventListener("change", () => (show(data.views[byId("view").value]), remember()));
byId("search").addEventListener("input", filter);
byId("only").addEventListener("change", filter);
byId("search").addEventListener("keydown", (event) => {
  if (!["Enter", "ArrowDown"].includes(event.key)) return;
  event.preventDefault();
  const row = representative(filter());
  if (!row) return;
  tree.reveal(row);
  byId("tree").querySelector("[tabindex='0']").focus({ preventScroll: true });
  tree.choose(row);
});
byId("to-lead")?.addEventListener("click", () => {
  show(leadView, leadRow);
  remember();
  byId("explorer").scrollIntoView();
  byId("tree").querySelector("[aria-selected=true]").focus({ preventScroll: true });
});
document.addEventListener("click", (event) => {
  const link = event.target.closest("a.entry");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  location.hash = link.hash;
  follow();
  byId("explorer").scrollIntoView();
});
addEventListener("hashchange", () => location.hash !== shownAddress && follow());
let drawnWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth === drawnWidth) return;
  drawnWidth = innerWidth;
  drawCharts();
  showEntry(tree.chosen);
});
slashFocuses(byId("search"));
if (follow()) byId("explorer").scrollIntoView();
