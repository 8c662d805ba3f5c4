// The card that shows the health of the late labels.

function formatDelay(seconds) {
  if (seconds === null) return MISSING_VALUE;
  return seconds < 48 * 3600 ? formatDuration(seconds) : `${formatDecimal(seconds / 86400, 1)} days`;
}

function renderDelayTable(delays) {
  const renderRow = (cellTag, name, ...values) =>
    createHtml("tr", "", createHtml(cellTag, "classes", name), values.map((value) => createHtml(cellTag, "number", value)));
  const rows = delays.map((delay) =>
    renderRow(
      "td",
      createHtml("span", "chip", String(delay.label)),
      formatCount(delay.count),
      formatDelay(delay.median_seconds),
      formatDelay(delay.p99_seconds),
    ),
  );
  const table = createHtml("table", "", renderRow("th", "Class", "Labels", "Median delay", "99th percentile"), rows);
  return populateElement(createHtml("div", "scroll", table), { tabindex: 0 });
}

function renderLabelHealth({ label_health: health, late_labels: counts }) {
  const formatTotal = (...outcomes) => formatCount(outcomes.reduce((sum, outcome) => sum + (counts[outcome] ?? 0), 0));
  const statistics = {
    "Rows without a label": formatTotal("waiting"),
    "Labelled, not yet learned": formatTotal("labelled"),
    "Mature after": formatDelay(health.maturity_seconds),
    "Mature rows with a label": formatPercent(health.labelled_share, 1),
    "Assigned the default label": formatTotal("defaulted"),
    Corrections: formatTotal("corrected"),
    "Dropped without a label": formatTotal("expired", "evicted"),
    "Time since the last label": formatDelay(health.seconds_since_label),
  };
  const definitions = Object.entries(statistics).map(([name, value]) =>
    createHtml("div", "", createHtml("dt", "note", name), createHtml("dd", "", value)),
  );
  return [
    Object.values(health.problems).map((message) => createHtml("p", "problem", message)),
    createHtml("dl", "", definitions),
    health.delays.length > 0 && renderDelayTable(health.delays),
  ];
}
