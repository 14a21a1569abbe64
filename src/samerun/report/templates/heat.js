// A heat map of a tensor's errors: the last axis across, and all the others down.
const index = (numbers) => `[${numbers.join(", ")}]`;
const product = (numbers) => numbers.reduce((total, number) => total * number, 1);
const unravel = (row, sizes) => sizes.map((size, axis) => Math.floor(row / product(sizes.slice(axis + 1))) % size);

// Ticks stand on the first axis that has several places, so that they read as an index does.
function rowTicks(sizes, most) {
  const axis = Math.max(sizes.findIndex((size) => size > 1), 0);
  const rows = sizes.length ? roundNumbers(0, sizes[axis] - 1, most).map((n) => n * product(sizes.slice(axis + 1))) : [];
  return rows.map((row) => [row + 0.5, sizes.length > 1 ? index(unravel(row, sizes)) : String(row)]);
}

function cellName({ shape, cell }, row, column) {
  const sizes = shape.slice(0, -1);
  const first = [...unravel(row * cell[0], sizes), column * cell[1]];
  const last = [...unravel(Math.min((row + 1) * cell[0], product(sizes)) - 1, sizes), Math.min((column + 1) * cell[1], shape.at(-1)) - 1];
  return index(first) === index(last) ? `At ${index(first)}` : `Worst from ${index(first)} to ${index(last)}`;
}

function heatMap(heat, width, tall, across = "last axis") {
  const { shape, cell, size, largest } = heat;
  const values = cellValues(heat);
  const smallest = values.reduce((least, value) => (value > 0 && value < least ? value : least), largest);
  const range = [Math.min(Math.max(smallest, largest / 1000), largest / 10), largest];
  const down = rowTicks(shape.slice(0, -1), tall / 30);
  const margins = { left: 12 + 6.2 * Math.max(1, ...down.map(([, text]) => text.length)), right: 10 };
  const height = tall + MARGINS.top + MARGINS.bottom;
  const ticks = roundNumbers(0, shape.at(-1) - 1, width / 70).map((n) => [n + 0.5, String(n)]);
  const chart = frame(width, height, { low: 0, high: size[1] * cell[1], ticks, title: across }, { low: size[0] * cell[0], high: 0, ticks: down }, margins);
  const { box } = chart;
  const [cellWidth, cellHeight] = [(box.right - box.left) / size[1], tall / size[0]];
  const place = `left: ${(100 * box.left) / width}%; top: ${(100 * box.top) / height}%; width: ${(100 * (box.right - box.left)) / width}%; height: ${(100 * tall) / height}%`;
  const canvas = paint(html("canvas", { role: "img", "aria-label": "Heat map of the error", style: place }), size, values, range);
  const outline = chart.node.appendChild(svg("rect", { class: "chosen", width: cellWidth, height: cellHeight, visibility: "hidden" }));
  const hint = "Point at a cell for its error.";
  const readout = html("p", { class: "readout", "aria-live": "off" }, hint);
  const leave = () => {
    readout.textContent = hint;
    outline.setAttribute("visibility", "hidden");
  };
  const point = (event) => {
    const at = chart.pointer(event);
    const [row, column] = [Math.floor((at.y - box.top) / cellHeight), Math.floor((at.x - box.left) / cellWidth)];
    if (row < 0 || column < 0 || row >= size[0] || column >= size[1]) return leave();
    const value = values[row * size[1] + column];
    readout.textContent = `${cellName(heat, row, column)}: ${value === Infinity ? "NaN or infinity" : value ? figure(value) : "equal"}`;
    fill(outline, { x: box.left + column * cellWidth, y: box.top + row * cellHeight, visibility: "visible" }, []);
  };
  onPointer(chart.node, point, leave);
  const key = [values.includes(0) && "Blank is equal.", values.includes(Infinity) && "Red is NaN or infinity.", cell[0] * cell[1] > 1 && `A cell is the worst of ${whole(cell[0])} by ${whole(cell[1])}.`];
  return [
    html("div", { class: "heat" }, canvas, chart.node),
    largest > 0 && html("p", { class: "scale muted" }, "absolute error", ` ${figure(range[0])}`, ramp(), figure(largest)),
    readout,
    html("p", { class: "muted" }, key.filter(Boolean).join(" ")),
  ].filter(Boolean);
}
