// Building blocks. Text only ever enters the page as text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes) => fill(document.createElementNS(document.querySelector("svg").namespaceURI, tag), attributes, []);

function figure(value, digits = 2) {
  if (typeof value !== "number") return value ?? "";
  const size = Math.abs(value);
  const short = size && (size < 0.01 || size >= 1e6);
  if (short) return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  return String(Number(value.toPrecision(digits)));
}

const whole = (count) => count.toLocaleString("en");
const isGradient = (row) => row.kind.endsWith("gradient");
const PREFIXES = { settings: "settings for ", optimizer_state: "optimizer's state for ", optimizer_gradient: "optimizer's gradient of ", update: "update of ", recomputed: "recomputed ", optimizer_weight: "before its update, ", weight: "later, ", final_weight: "final " };
const isBackward = (row) => isGradient(row) || row.kind in PREFIXES;
const label = (row, name = row.name) => `${PREFIXES[row.kind] ?? (isGradient(row) ? "gradient of " : "")}${name}${row.call ? ` (call ${row.call})` : ""}`;

// An axis is [low, high, place of low, place of high].
const place = ([low, high, start, end], value) => start + ((value - low) / (high - low)) * (end - start);
