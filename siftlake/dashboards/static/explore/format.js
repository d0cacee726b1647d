// Display text for counts and column values.

export const formatCount = (count) => count.toLocaleString("en");
export const formatUnitCount = (count, unit) => `${formatCount(count)} ${unit}${count === 1 ? "" : "s"}`;

export function formatValue(value) {
  if (value == null) return "(none)";
  return typeof value === "number" && !Number.isInteger(value) ? String(+value.toPrecision(3)) : String(value);
}
