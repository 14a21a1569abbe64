// What the page calls an entry.
const isGradient = (row) => row.kind.endsWith("gradient");
const PREFIXES = { settings: "settings for ", optimizer_state: "optimizer's state for ", optimizer_gradient: "optimizer's gradient of ", update: "update of ", recomputed: "recomputed ", optimizer_weight: "before its update, ", weight: "later, ", final_weight: "final " };
const isBackward = (row) => isGradient(row) || row.kind in PREFIXES;
const label = (row, name = row.name) => `${PREFIXES[row.kind] ?? (isGradient(row) ? "gradient of " : "")}${name}${row.call ? ` (call ${row.call})` : ""}`;
