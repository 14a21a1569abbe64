// Axes, drawn at the size at which they are shown, and the cells of heat maps.
const MARGINS = { left: 62, right: 14, top: 8, bottom: 36 };

// An axis has `low`, `high`, `ticks` as [value, text], and a `title`.
function frame(width, height, across, up, margins = {}) {
  const { left, right, top, bottom } = { ...MARGINS, ...margins };
  const box = { left, right: width - right, top, bottom: height - bottom };
  const scale = ({ low, high }, start, end) => (value) => start + ((value - low) / (high - low)) * (end - start);
  const [x, y] = [scale(across, box.left, box.right), scale(up, box.bottom, box.top)];
  const node = svg(
    "svg",
    { class: "chart", viewBox: `0 0 ${width} ${height}` },
    svg("path", { class: "grid", d: across.ticks.map(([at]) => `M${x(at)} ${box.top}V${box.bottom}`).join("") + up.ticks.map(([at]) => `M${box.left} ${y(at)}H${box.right}`).join("") }),
    svg("path", { class: "axis", d: across.ticks.map(([at]) => `M${x(at)} ${box.bottom}v4`).join("") + up.ticks.map(([at]) => `M${box.left} ${y(at)}h-4`).join("") }),
    across.ticks.map(([at, text]) => svg("text", { class: "across", x: x(at), y: box.bottom + 16 }, text)),
    up.ticks.map(([at, text]) => svg("text", { class: "up", x: box.left - 7, y: y(at) }, text)),
    across.title && svg("text", { class: "title", x: (box.left + box.right) / 2, y: height - 4 }, across.title),
    up.title && svg("text", { class: "title", transform: `translate(11 ${(box.top + box.bottom) / 2}) rotate(-90)` }, up.title),
  );
  const pointer = (event) => new DOMPoint(event.clientX, event.clientY).matrixTransform(node.getScreenCTM().inverse());
  return { node, x, y, box, pointer };
}

// Whole numbers from low to high, in strides of 1, 2 or 5 times a power of ten.
function roundNumbers(low, high, most) {
  const least = Math.max((high - low) / Math.max(most, 1), 1);
  const stride = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(least))).find((n) => n >= least);
  const first = Math.ceil(low / stride) * stride;
  return Array.from({ length: Math.floor((high - first) / stride) + 1 }, (_, n) => first + n * stride);
}

const countAxis = (low, high, width, title) => {
  const spare = Math.max((high - low) / 60, 0.4);
  return { low: low - spare, high: high + spare, title, ticks: roundNumbers(low, high, width / 90).map((n) => [n, String(n)]) };
};

// The inverse of `encode_cells`. NaN is no figure.
function cellValues({ codes, largest }) {
  const bytes = new DataView(Uint8Array.from(atob(codes), (character) => character.charCodeAt(0)).buffer);
  return Array.from({ length: bytes.byteLength / 2 }, (_, n) => {
    const code = bytes.getUint16(2 * n, true);
    return { 65535: 0, 65534: Infinity, 65533: NaN }[code] ?? largest * 10 ** (-code / 1000);
  });
}

// One pixel for each cell, on a log scale from low to high. `zero` is the colour of that value.
function paint(canvas, [rows, columns], values, [low, high], zero) {
  const pixels = new ImageData(columns, rows);
  values.forEach((value, n) => {
    const share = Math.min(Math.max(Math.log(value / low) / Math.log(high / low) || 0, 0), 1);
    const colour = value === Infinity ? [213, 30, 60] : value === 0 ? zero : value && data.palette[Math.round(share * (data.palette.length - 1))];
    if (colour) pixels.data.set([...colour, 255], 4 * n);
  });
  fill(canvas, { width: columns, height: rows }, []).getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}

const ramp = () => html("span", { class: "ramp", style: `background: linear-gradient(to right, ${data.palette.map((colour) => `rgb(${colour})`)})` });

// A finger has no hover, so a tap counts too.
function onPointer(node, point, leave) {
  for (const kind of ["pointermove", "pointerdown"]) node.addEventListener(kind, point);
  node.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && leave());
}
