// Colours the heat maps, and shows the figure under the pointer.
const tip = byId("tip");

function tell(plot, describe) {
  const hide = () => (tip.hidden = true);
  const point = (event) => {
    const { left, width } = plot.getBoundingClientRect();
    const column = Math.floor(((event.clientX - left) / width) * data.steps.length);
    const said = column in data.steps && describe(column, event);
    if (!said) return hide();
    tip.hidden = false;
    tip.textContent = `${data.merged ? "Largest from step" : "Step"} ${whole(data.steps[column])}${data.merged && column + 1 in data.steps ? ` to ${whole(data.steps[column + 1] - 1)}` : ""}, ${said}`;
    tip.style.left = `${Math.max(Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20), 4)}px`;
    tip.style.top = `${event.clientY - tip.offsetHeight - 10}px`;
  };
  onPointer(plot, point, hide);
}

for (const curve of document.querySelectorAll(".by-step")) {
  const figures = curve.dataset.figures.split(",");
  tell(curve.querySelector("svg"), (column) => `${curve.querySelector(".title").textContent.toLowerCase()}: ${figures[column]}`);
}

for (const map of document.querySelectorAll(".map")) {
  const cells = JSON.parse(map.querySelector("script").textContent);
  const values = cellValues(cells);
  const canvas = paint(map.querySelector("canvas"), cells.size, values, cells.range, [150, 150, 150]);
  const names = [...map.querySelectorAll(".row")].map((row) => row.getAttribute("aria-label"));
  map.querySelector(".ramp").replaceWith(ramp());
  tell(map.querySelector("svg"), (column, event) => {
    const { top, height } = canvas.getBoundingClientRect();
    const row = Math.floor(((event.clientY - top) / height) * names.length);
    const value = values[row * cells.size[1] + column];
    return row in names && `${names[row]}: ${Number.isNaN(value) ? "none" : value === Infinity ? "NaN or infinity" : figure(value)}`;
  });
}

const openTarget = () => document.querySelector("details:target")?.setAttribute("open", "");
addEventListener("hashchange", openTarget);
addEventListener("scroll", () => (tip.hidden = true));
openTarget();
