// The realised scores of the labelled rows, and the estimated scores of the unlabelled ones.

const MIN_SKILL = 0.01;

const formatRowCount = (count = 0, adjective) => `${formatCount(count)} ${adjective} ${count === 1 ? "row" : "rows"}`;
const countAccuracyRows = ({ recall = [] }) => recall.reduce((sum, { rows }) => sum + rows, 0);

function renderTile(title, value, notes, className = "") {
  const heading = createHtml("h2", "", title);
  const paragraphs = [notes].flat().map((note) => renderNote("p", note));
  return createHtml("div", `card ${className}`, heading, createHtml("p", "value", value), paragraphs);
}

// With imbalanced classes accuracy is uninformative, so it comes last.
function renderScoreTiles(scores) {
  const windowNote = formatRowCount(scores.rows, "labelled");
  const accuracyTile = renderTile(
    "Accuracy before learning",
    formatPercent(scores.accuracy, 1),
    [`majority class scores ${formatPercent(scores.baseline, 1)}`, formatRowCount(countAccuracyRows(scores), "labelled")],
    scores.imbalanced ? "" : "accuracy",
  );
  const probabilityTiles = [
    renderTile(
      "Skill over the base rate",
      formatPercent(scores.skill),
      [`log loss ${formatDecimal(scores.log_loss)}, baseline ${formatDecimal(scores.base_log_loss)}`, windowNote],
      scores.skill < MIN_SKILL ? "error" : "accuracy",
    ),
  ];
  if ("positive" in scores) {
    probabilityTiles.push(
      renderTile("ROC AUC", formatDecimal(scores.roc_auc), [
        `PR AUC ${formatDecimal(scores.pr_auc)}, baseline ${formatDecimal(scores.base_rate)}`,
        windowNote,
      ]),
      renderTile(`Recall of ${scores.positive}`, formatPercent(scores.positive_recall), [
        `precision ${formatPercent(scores.precision)} at the threshold ${scores.threshold}`,
        windowNote,
      ]),
    );
  }
  return scores.imbalanced ? [...probabilityTiles, accuracyTile] : [accuracyTile, ...probabilityTiles];
}

function renderEstimates({ estimates, figures: scores }) {
  const formatFraction = (fraction) => formatPercent(fraction, 1);
  const renderFigure = (kind, value, rowCountText) =>
    createHtml("dd", kind, createHtml("b", "", value), ` ${kind} `, renderNote("span", rowCountText));
  const renderScore = (title, name, formatScore, labelledRowCount) =>
    createHtml(
      "div",
      "",
      createHtml("dt", "note name", title),
      renderFigure("estimated", formatScore(estimates[name]), formatRowCount(estimates.rows, "unlabelled")),
      renderFigure("realised", formatScore(scores[name]), formatRowCount(labelledRowCount, "labelled")),
    );
  const accuracy = renderScore("Accuracy", "accuracy", formatFraction, countAccuracyRows(scores));
  if (!("positive" in estimates)) return accuracy;
  return [
    accuracy,
    renderScore(`Precision of ${estimates.positive}`, "precision", formatFraction, scores.rows),
    renderScore(`Recall of ${estimates.positive}`, "positive_recall", formatFraction, scores.rows),
    renderScore("ROC AUC", "roc_auc", formatDecimal, scores.rows),
  ];
}
