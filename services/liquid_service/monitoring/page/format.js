// Formatters and array helpers. Times are Unix times in seconds.

const MISSING_VALUE = "–";

function formatPercent(fraction, digits = 0) {
  if (fraction === null || fraction === undefined) return MISSING_VALUE;
  return `${(100 * fraction).toFixed(digits)}%`;
}

function formatDuration(seconds) {
  if (seconds < 90) return `${Math.round(seconds)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return `${Math.round(seconds / 3600)} h`;
}

const formatCount = (count) => (count === null ? MISSING_VALUE : count.toLocaleString("en"));
const formatDecimal = (value, digits = 3) => value?.toFixed(digits) ?? MISSING_VALUE;
const formatTime = (time) => new Date(1000 * time).toLocaleTimeString("en-GB");
const formatDateTime = (time) =>
  new Date(1000 * time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "medium" });
const formatList = (items) => new Intl.ListFormat("en-GB").format(items.map(String));
const compareNames = new Intl.Collator("en", { numeric: true }).compare;
const findIndices = (items, predicate) => items.flatMap((item, index) => (predicate(item) ? [index] : []));
