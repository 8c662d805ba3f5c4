// Poll live.json and render the page.

const POLL_INTERVAL_MS = 1000;
const REQUEST_TIMEOUT_MS = 10_000;
const MIN_RELATIVE_EXPERT_SHARE = 0.4; // as a fraction of an equal share of the predictions
const MAX_NAMED_VOTERS = 6;
const MAX_CLASS_LIST_LENGTH = 120;
const MIN_TREND = 1e-3;
const NO_DATA_MESSAGE = "No rows have been received. Send rows with POST /learn, or with liquid-stream produce.";

let liveData = null;
let pointerX = null; // relative to the history chart, or null if the pointer is outside it

const formatShift = ({ column, how }) => `${column}: ${how}`;

function findActiveExperts(point) {
  return findIndices(point.experts, (share) => share > MIN_RELATIVE_EXPERT_SHARE / point.experts.length);
}

function renderMeter(fraction, ...extraChildren) {
  const fill = createHtml("i", "");
  fill.style.width = formatPercent(fraction ?? 0);
  const value = createHtml("span", "number", formatPercent(fraction));
  return createHtml("div", "meter", createHtml("span", "bar", fill), value, extraChildren);
}

function formatVoters(voterIndices, voterCount) {
  if (voterIndices.length === voterCount) return "All voters";
  if (voterIndices.length > MAX_NAMED_VOTERS) return `${voterIndices.length} voters`;
  return `${voterIndices.length > 1 ? "Voters" : "Voter"} ${formatList(voterIndices)}`;
}

function renderHeadline({ voters, keys, points, role, rows_learned, rates, trouble: errorMessage }) {
  if (errorMessage) return [createHtml("b", "error", errorMessage)];
  if (!voters.length) return ["Starting: no model is loaded yet."];
  if (!rows_learned) return ["Waiting for the first labelled rows."];
  if (role !== "trainer") return [`This ${role} serves the trainer's model, and shows its history.`];
  if (keys) return renderKeyHeadline(keys);

  const renderSentence = (voterIndices, className, verb) => {
    if (!voterIndices.length) return [];
    const subject = createHtml("b", className, formatVoters(voterIndices, voters.length));
    return [subject, ` ${voterIndices.length > 1 ? "are" : "is"} ${verb}. `];
  };
  const isScoring = rates.scored !== 0;
  const isActive = points.length > 0 && (isScoring || rates.predicted !== 0);
  const students = isScoring ? findIndices(voters, (voter) => voter.student.guru) : [];
  const experts = isActive ? findActiveExperts(points.at(-1)).filter((index) => voters[index].rows) : [];
  const sentences = [
    ...renderSentence(students, "student", "learning"),
    ...renderSentence(experts, "expert", "predicting"),
  ];
  return sentences.length ? sentences : ["Idle, and ready to predict."];
}

function formatRate(rowsPerSecond) {
  if (rowsPerSecond === 0) return "idle";
  if (rowsPerSecond === null) return "receiving";
  return `${formatCount(Math.round(rowsPerSecond))} per second`;
}

function renderTiles(data) {
  const { new: newCount, recalled: recalledCount } = data.drift_counts;
  const driftNote = `${formatCount(newCount)} new · ${formatCount(recalledCount)} recalled`;
  const snapshotNote =
    data.snapshot_time === null ? "no snapshot yet" : `snapshot ${formatDuration(data.time - data.snapshot_time)} old`;
  const isTrainer = data.role === "trainer";
  const learnedNote = isTrainer ? formatRate(data.rates.scored) : "by the trainer";
  return [
    ...renderScoreTiles(data.figures),
    renderTile("Rows learned", formatCount(data.rows_learned), learnedNote),
    data.keys ? renderKeyTiles(data.keys) : renderTile("Drifts", formatCount(newCount + recalledCount), driftNote),
    renderTile("Rows predicted here", formatCount(data.rows_predicted), formatRate(data.rates.predicted)),
    isTrainer
      ? renderTile("Lag in messages", formatCount(data.lag), `${formatCount(data.rejected)} rejected · ${snapshotNote}`)
      : renderTile("Staleness", data.staleness === null ? MISSING_VALUE : formatDuration(data.staleness), snapshotNote),
  ];
}

function renderTrend(trend) {
  if (trend > MIN_TREND) return createHtml("span", "trend success", "▲");
  if (trend < -MIN_TREND) return createHtml("span", "trend error", "▼");
  return createHtml("span", "trend");
}

// Return the most frequent classes that fit in MAX_CLASS_LIST_LENGTH characters, and at least one, sorted by name.
function selectListedClasses(classes) {
  let length = 0;
  const listedClasses = classes.filter(([name], index) => {
    length += name.length;
    return index === 0 || length <= MAX_CLASS_LIST_LENGTH;
  });
  return listedClasses.toSorted(([left], [right]) => compareNames(left, right));
}

function renderVoterRow(voter, voterIndex) {
  const renderBadge = (role) => voter[role].guru && createHtml("span", `badge ${role}`, role);
  const renderChip = ([name, rowCount]) =>
    populateElement(createHtml("span", "chip", name), { title: `${name}: ${formatCount(rowCount)} rows` });
  const chips = selectListedClasses(voter.classes).map(renderChip);
  const omittedClassCount = voter.known - chips.length;
  return createHtml(
    "tr",
    "",
    createHtml("td", "voter", createHtml("b", "", voterIndex), renderBadge("student"), renderBadge("expert")),
    createHtml("td", "number", formatCount(voter.rows)),
    createHtml("td", "expert", renderMeter(liveData.points.at(-1)?.experts[voterIndex] ?? null)),
    createHtml("td", "", renderMeter(voter.score, renderTrend(voter.trend))),
    createHtml("td", "classes", chips, omittedClassCount > 0 && renderNote("span", `and ${formatCount(omittedClassCount)} more`)),
  );
}

// The unused voters share one row.
function renderVoterRows(voters) {
  const unusedVoters = findIndices(voters, (voter) => !voter.rows);
  const unusedText = `${formatVoters(unusedVoters, voters.length)}: unused`;
  return [
    voters.map((voter, voterIndex) => voter.rows > 0 && renderVoterRow(voter, voterIndex)),
    unusedVoters.length > 0 && createHtml("tr", "", createHtml("td", "classes note", unusedText)),
  ];
}

function renderRecallList(classes = []) {
  if (!classes.length) return renderNote("p", "No rows have been scored yet.");
  const renderItem = ({ class: name, right: correctCount, rows: rowCount }) => {
    const meter = renderMeter(correctCount / rowCount, renderNote("span", `of ${formatCount(rowCount)}`));
    return createHtml("li", "", createHtml("span", "name", name), meter);
  };
  return createHtml("ul", "", classes.map(renderItem));
}

function renderDriftList({ drifts, drift_counts }) {
  if (!drifts.length) return renderNote("li", "None so far.");
  const renderItem = ({ kind, voter, row, reason, time }) =>
    createHtml(
      "li",
      kind,
      createHtml("span", "badge", kind),
      `row ${formatCount(row)}, voter ${voter}`,
      time && renderNote("span", formatDateTime(time)),
      createHtml("p", "reason", reason),
    );
  const totalCount = drift_counts.new + drift_counts.recalled;
  return [
    totalCount > drifts.length && renderNote("li", `These are the latest ${drifts.length} of ${formatCount(totalCount)}.`),
    drifts.map(renderItem).reverse(),
  ];
}

function renderContextList({ contexts, drifts, min_context_rows }) {
  if (!contexts.length) return renderNote("li", "None so far.");
  const formatRowRange = ([start, stop]) => {
    const startTime = drifts.find((drift) => drift.row === start)?.time;
    const range = `${formatCount(start)} to ${formatCount(stop)}`;
    return startTime ? `${range} (from ${formatDateTime(startTime)})` : range;
  };
  const countRows = (rowRanges) => rowRanges.reduce((sum, [start, stop]) => sum + stop - start, 0);
  const totalRowCount = countRows(contexts.flatMap(({ seen }) => seen));
  const describeWithoutShifts = (rowCount) => {
    if (contexts.length === 1) return "the only context so far";
    const isComparable = Math.min(rowCount, totalRowCount - rowCount) >= min_context_rows;
    return isComparable ? "the same inputs as the others" : "too few rows to compare";
  };
  return contexts.map(({ voter, seen: rowRanges, apart: shifts }) =>
    createHtml(
      "li",
      "",
      createHtml("b", "", `Voter ${voter}`),
      renderNote("span", `rows ${rowRanges.map(formatRowRange).join(", ")}`),
      createHtml("p", "reason", shifts.map(formatShift).join("; ") || describeWithoutShifts(countRows(rowRanges))),
    ),
  );
}

function describeAbsenceOfShifts({ rows_predicted, sampled_rows, min_sampled_rows, rows_learned, min_context_rows }) {
  if (!rows_predicted) return "This process has received no unlabelled rows.";
  if (rows_learned < min_context_rows) {
    return `Too few rows to compare: ${rows_learned} are learned, and ${min_context_rows} are needed.`;
  }
  if (sampled_rows < min_sampled_rows) {
    return `Too few rows to compare: ${sampled_rows} are sampled, and ${min_sampled_rows} are needed.`;
  }
  return `No column differs from the training data in a sample of ${formatRowCount(sampled_rows, "recent")}.`;
}

function renderShiftList(data) {
  const { shifts, more_shifts: omittedCount } = data;
  if (!shifts.length) return renderNote("li", describeAbsenceOfShifts(data));
  const renderItem = (shift) => {
    const effectSize = renderNote("span", `effect size ${formatDecimal(shift.size, 1)}`);
    return createHtml("li", "", createHtml("span", "reason", formatShift(shift)), effectSize);
  };
  return [shifts.map(renderItem), omittedCount > 0 && renderNote("li", `And ${formatCount(omittedCount)} more.`)];
}

// Columns with the same message share one item.
function renderColumnProblems({ column_problems: problems, more_column_problems: omittedCount }) {
  const renderItem = ([message, group]) =>
    createHtml("li", "", group.map(({ column }) => createHtml("b", "", column)), createHtml("p", "reason", message));
  return [
    [...Map.groupBy(problems, ({ message }) => message)].map(renderItem),
    omittedCount > 0 && renderNote("li", `And ${formatCount(omittedCount)} more.`),
  ];
}

function renderTooltip(point) {
  const renderRow = (className, name, value) =>
    createHtml("p", className, createHtml("span", "", name), value || MISSING_VALUE);
  const students = findIndices(point.students, (share) => share > 0);
  const scoreRows = [
    renderRow("", formatTime(point.time), `${formatCount(point.scored + point.predicted)} rows`),
    renderRow("accuracy", "accuracy", formatPercent(point.accuracy, 1)),
    renderRow("estimate", "estimated accuracy", formatPercent(point.estimate, 1)),
    renderRow("skill", "skill", formatPercent(point.skill)),
    renderRow("baseline", "majority class", formatPercent(point.baseline, 1)),
    renderRow("novelty", "novelty", formatPercent(point.novelty)),
  ];
  if (liveData.keys) return scoreRows;
  return [
    scoreRows,
    renderRow("student", "learning", students.map((index) => `voter ${index}`).join(", ")),
    findActiveExperts(point).map((index) =>
      renderRow("expert", `voter ${index} predicted`, formatPercent(point.experts[index])),
    ),
  ];
}

function updateHistoryChart() {
  const { points } = liveData;
  const width = Math.max(4 * MARGIN_LEFT, getElement("history").clientWidth); // clientWidth is 0 while it is hidden
  const hoveredIndex =
    pointerX === null ? -1 : Math.floor(((pointerX - MARGIN_LEFT) / (width - MARGIN_LEFT)) * points.length);
  const hoveredPoint = points[hoveredIndex];
  if (points.length) {
    updateElement("history", renderHistoryChart(liveData, width, hoveredPoint ? hoveredIndex : null));
  } else {
    const message = liveData.rows_learned ? "This model was loaded without a history." : NO_DATA_MESSAGE;
    updateElement("history", createHtml("p", "empty", message));
  }

  const tooltip = getElement("tooltip");
  tooltip.hidden = !hoveredPoint;
  if (!hoveredPoint) return;
  updateElement("tooltip", renderTooltip(hoveredPoint));
  const left = pointerX > width / 2 ? Math.max(0, pointerX - tooltip.offsetWidth) : pointerX + 36;
  tooltip.style.left = `${left}px`;
}

function updatePage() {
  if (!liveData) return;
  const graphRole = document.querySelector("#graph-role :checked").value;
  const hasLateLabels = ["waiting", "joined", "defaulted", "early"].some((name) => liveData.late_labels[name]);
  updateElement("headline", renderHeadline(liveData));
  updateElement("tiles", renderTiles(liveData));
  getElement("estimates-card").hidden = !liveData.estimates.rows;
  updateElement("estimates", renderEstimates(liveData));
  updateKeyCards(liveData.keys);
  updateHistoryChart();
  updateElement("graph", renderDelegationGraph(liveData.voters, graphRole));
  updateElement("voters", renderVoterRows(liveData.voters));
  updateElement("recall", renderRecallList(liveData.figures.recall));
  updateElement("drifts", renderDriftList(liveData));
  updateElement("contexts", renderContextList(liveData));
  updateElement("shifts", renderShiftList(liveData));
  updateElement("column-problems", renderColumnProblems(liveData));
  getElement("column-problems-card").hidden = !liveData.column_problems.length;
  getElement("labels-card").hidden = !hasLateLabels;
  if (liveData.label_health) updateElement("labels", renderLabelHealth(liveData));
  getElement("history-card").classList.toggle("imbalanced", Boolean(liveData.figures.imbalanced));
}

function fetchWithToken(path) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  return fetch(path, { headers, cache: "no-store", signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
}

// Polling stops after a 401 or 403. Submitting the login form restarts it.
async function pollLiveData() {
  const main = document.querySelector("main");
  try {
    const response = await fetchWithToken("live.json");
    getElement("login").hidden = response.status !== 401;
    getElement("access-error").hidden = response.status !== 403;
    if ([401, 403].includes(response.status)) {
      main.hidden = true;
      const hasToken = Boolean(sessionStorage.getItem("token"));
      updateElement("login-note", hasToken ? "The token was rejected." : "It is stored in this tab only.");
      const { error } = await response.json();
      updateElement("access-error", `Access denied: ${error}.`);
      updateStatus("access denied", "error");
      return;
    }
    if (!response.ok) throw new Error(response.statusText);
    liveData = await response.json();
    main.hidden = false;
    main.classList.remove("stale");
    updateProblems(liveData);
  } catch {
    main.classList.add("stale");
    updateStatus("no response from the service, retrying", "error");
  }
  setTimeout(pollLiveData, POLL_INTERVAL_MS);
  updatePage();
}

getElement("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", getElement("token").value);
  pollLiveData();
});
getElement("metrics-link").addEventListener("click", async (event) => {
  // A link cannot send an Authorization header, so with a token the metrics open in a dialog.
  if (!sessionStorage.getItem("token")) return;
  event.preventDefault();
  const response = await fetchWithToken("metrics");
  updateElement("metrics-text", await response.text());
  getElement("metrics").showModal();
});
getElement("theme").addEventListener("click", () => {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
  localStorage.theme = dataset.theme;
});
getElement("history").addEventListener("pointermove", (event) => {
  pointerX = event.clientX - getElement("history").getBoundingClientRect().left;
  updateHistoryChart();
});
getElement("history").addEventListener("pointerleave", () => {
  pointerX = null;
  updateHistoryChart();
});
getElement("graph-role").addEventListener("change", updatePage);
addEventListener("resize", updatePage);
if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
pollLiveData();
