// The status in the header, and the banners that explain it.

// These two are also the thresholds of the Prometheus alerts.
const MAX_SHIFT_SIZE = 0.5;
const MAX_STALENESS_SECONDS = 60;
const MAX_NAMED_COLUMNS = 5;

function formatColumns(names) {
  const omittedCount = names.length - MAX_NAMED_COLUMNS;
  return formatList(omittedCount > 0 ? [...names.slice(0, MAX_NAMED_COLUMNS), "others"] : names);
}

// Return the problems, the most severe first. One without a `message` is explained elsewhere on the page.
function findProblems({ trouble: errorMessage, log_up, staleness, label_health, shifts }) {
  const largeShifts = shifts.filter(({ size }) => size > MAX_SHIFT_SIZE);
  const { missing, shifted } = Object.groupBy(largeShifts, ({ how }) =>
    how === "more often missing" ? "missing" : "shifted",
  );
  const problems = [
    errorMessage && { severity: "error", status: "error" },
    !log_up && {
      severity: "error",
      status: "log unavailable",
      message: "The log cannot be reached, so nothing is learned. A model that is loaded continues to predict.",
    },
    missing && {
      severity: "error",
      status: "missing columns",
      message:
        `More often missing in the rows sent for prediction: ${formatColumns(missing.map(({ column }) => column))}. ` +
        "Check upstream for a dropped or renamed field, or a new type.",
    },
    Object.keys(label_health?.problems ?? {}).length > 0 && { severity: "error", status: "check the labels" },
    staleness > MAX_STALENESS_SECONDS && {
      severity: "warning",
      status: "stale model",
      message: `This process last confirmed ${formatDuration(staleness)} ago that it had the trainer's newest model.`,
    },
    shifted && {
      severity: "warning",
      status: "shifted columns",
      message:
        "The rows sent for prediction differ from the training data in " +
        `${formatColumns(shifted.map(({ column, how }) => `${column} (${how})`))}.`,
    },
  ];
  return problems.filter(Boolean);
}

function updateStatus(text, severity) {
  updateElement("status", text);
  getElement("status").className = `pill ${severity}`;
}

function updateProblems(data) {
  const problems = findProblems(data);
  const [firstProblem] = problems;
  if (firstProblem) updateStatus(`${data.role} · ${firstProblem.status}`, firstProblem.severity);
  else updateStatus(`live · ${data.role}`, "success");
  const banners = problems.filter(({ message }) => message).map(({ severity, message }) => createHtml("p", severity, message));
  updateElement("problems", banners);
  getElement("problems").hidden = !banners.length;
}
