// The two SVG charts: the history chart and the delegation graph. Lengths are in CSS pixels.

const MARGIN_LEFT = 58;
const MARGIN_TOP = 24;
const PLOT_HEIGHT = 150;
const MIN_DRIFT_LABEL_GAP = 58;
const TIME_TICK_SPACING = 170;
const NODE_RADIUS = 13;
const GRAPH_RADIUS = 104;
const GRAPH_MARGIN = 46;
const MAX_CIRCLE_NODES = 12;
const NODE_SPACING = 36;

const roundCoordinate = (value) => Number(value.toFixed(1));

// All points have the same width, so the x axis skips idle time. `scaleX` takes a fractional point index.
function computeLayout(width, pointCount, voterCount) {
  const pointWidth = (width - MARGIN_LEFT) / pointCount;
  const laneHeight = Math.max(16, Math.min(24, 320 / voterCount));
  const getLaneTop = (voterIndex) => MARGIN_TOP + PLOT_HEIGHT + 16 + voterIndex * laneHeight;
  return {
    width,
    pointWidth,
    laneHeight,
    getLaneTop,
    bottom: getLaneTop(voterCount),
    scaleX: (pointIndex) => roundCoordinate(MARGIN_LEFT + pointIndex * pointWidth),
    scaleY: (fraction) => roundCoordinate(MARGIN_TOP + PLOT_HEIGHT * (1 - fraction)),
  };
}

function renderVerticalLine({ bottom }, className, x, top) {
  return createSvg("line", { class: className, x1: x, x2: x, y1: top, y2: bottom });
}

function renderGrid({ width, scaleY }) {
  return [0, 0.5, 1].map((fraction) => [
    createSvg("line", { class: "grid", x1: MARGIN_LEFT, x2: width, y1: scaleY(fraction), y2: scaleY(fraction) }),
    createSvg("text", { x: 0, y: scaleY(fraction) }, formatPercent(fraction)),
  ]);
}

// Split a series at its null values into polylines of [x, y] vertices.
function computeSegments({ scaleX, scaleY }, points, seriesName) {
  const segments = [];
  for (const [index, point] of points.entries()) {
    if (point[seriesName] === null) continue;
    const y = scaleY(Math.max(0, point[seriesName]));
    if (index === 0 || points[index - 1][seriesName] === null) segments.push([[scaleX(index), y]]);
    segments.at(-1).push([scaleX(index + 1), y]);
  }
  return segments;
}

// Draw one curve per series, and fill the area under the last one.
function renderCurves(layout, points, seriesNames) {
  const zeroY = layout.scaleY(0);
  const areaPaths = computeSegments(layout, points, seriesNames.at(-1)).map(
    (segment) => `M${segment[0][0]},${zeroY}L${segment.join("L")}V${zeroY}Z`,
  );
  const curves = seriesNames.map((seriesName) => {
    const paths = computeSegments(layout, points, seriesName).map((segment) => `M${segment.join("L")}`);
    return createSvg("path", { class: `curve ${seriesName}`, d: paths.join("") });
  });
  return [createSvg("path", { class: "area", d: areaPaths.join("") }), curves];
}

// Draw a voter's share in one role as a step area. The square-root scale keeps a small share visible.
function renderActivity({ scaleX }, points, role, voterIndex, baseY, maxHeight) {
  const steps = points.map((point, index) => {
    const share = point[`${role}s`][voterIndex];
    return `V${(baseY - maxHeight * Math.sqrt(share)).toFixed(1)}H${scaleX(index + 1)}`;
  });
  const path = `M${MARGIN_LEFT},${baseY}${steps.join("")}V${baseY}Z`;
  return createSvg("path", { class: `activity ${role}`, "data-voter": voterIndex, d: path });
}

function renderLane(layout, points, voterIndex) {
  const top = layout.getLaneTop(voterIndex);
  const height = layout.laneHeight - 4;
  return [
    createSvg("text", { x: 0, y: top + height / 2 }, `voter ${voterIndex}`),
    createSvg("rect", { class: "lane", x: MARGIN_LEFT, y: top, width: layout.width - MARGIN_LEFT, height, rx: 3 }),
    renderActivity(layout, points, "expert", voterIndex, top + 0.7 * height, 0.7 * height),
    renderActivity(layout, points, "student", voterIndex, top + height, 0.3 * height),
  ];
}

// Only the latest drifts have a marker, but every point that includes a drift has a tick.
function renderDriftTicks({ scaleX, pointWidth }, points) {
  const width = Math.max(1, pointWidth);
  return findIndices(points, (point) => point.drifts > 0).map((index) =>
    createSvg("rect", { class: "drift-tick", x: scaleX(index), y: MARGIN_TOP - 6, width, height: 4 }),
  );
}

function renderDriftMarkers(layout, points, drifts) {
  const visibleDrifts = drifts.flatMap((drift) => {
    if (drift.time === null) return [];
    const index = points.findIndex((point) => point.start <= drift.time && drift.time <= point.time);
    if (index < 0) return [];
    const point = points[index];
    const fraction = (drift.time - point.start) / (point.time - point.start || 1);
    return [{ ...drift, x: layout.scaleX(index + fraction) }];
  });
  return visibleDrifts.map(({ kind, voter, x }, index) => {
    const gapToNext = (visibleDrifts[index + 1]?.x ?? Infinity) - x;
    const labelPosition = x < layout.width - 50 ? { x: x + 8, y: 8 } : { x: layout.width, y: -4, "text-anchor": "end" };
    return createSvg(
      "g",
      { class: `drift ${kind}` },
      renderVerticalLine(layout, "", x, 8),
      createSvg("circle", { cx: x, cy: 8, r: 4 }),
      gapToNext > MIN_DRIFT_LABEL_GAP && createSvg("text", labelPosition, `voter ${voter}`),
    );
  });
}

function renderEventMarkers(layout, points, events) {
  const visibleEvents = events.filter(({ time }) => time >= points[0].start);
  return visibleEvents.map(({ time, kind }, eventIndex) => {
    const nextPointIndex = points.findIndex((point) => point.time > time);
    const x = layout.scaleX(nextPointIndex < 0 ? points.length : nextPointIndex);
    const labelPosition = x > layout.width / 2 ? { x: x - 5, "text-anchor": "end" } : { x: x + 5 };
    const labelY = layout.scaleY(0) - 10 - 15 * (eventIndex % 4);
    const label = createSvg("text", { ...labelPosition, y: labelY }, kind);
    return createSvg("g", { class: "event" }, renderVerticalLine(layout, "", x, MARGIN_TOP), label);
  });
}

function renderTimeAxis({ width, bottom, scaleX }, points) {
  const lastTick = Math.min(points.length, Math.max(1, Math.floor(width / TIME_TICK_SPACING)));
  return Array.from({ length: lastTick + 1 }, (_, tick) => {
    const index = Math.round((tick * points.length) / lastTick);
    const anchor = { 0: "start", [lastTick]: "end" }[tick] ?? "middle";
    const time = points[Math.max(index - 1, 0)].time;
    return createSvg("text", { x: scaleX(index), y: bottom + 10, "text-anchor": anchor }, formatTime(time));
  });
}

// Draw the score curves above one lane per voter.
function renderHistoryChart({ points, drifts, events, voters: allVoters, keys, figures: scores }, width, hoveredIndex) {
  const voters = keys ? [] : allVoters; // the keys have no common voters
  const layout = computeLayout(width, points.length, voters.length);
  const seriesNames = scores.imbalanced ? ["novelty", "skill"] : ["baseline", "novelty", "estimate", "accuracy"];
  const gradientStops = [0.22, 0].map((opacity, offset) => createSvg("stop", { offset, "stop-opacity": opacity }));
  return createSvg(
    "svg",
    {
      viewBox: `0 0 ${width} ${layout.bottom + 18}`,
      role: "img",
      "aria-label": "Accuracy, students and experts over time",
    },
    createSvg("linearGradient", { id: "area-gradient", x2: 0, y2: 1 }, gradientStops),
    renderGrid(layout),
    renderCurves(layout, points, seriesNames),
    voters.map((_, voterIndex) => renderLane(layout, points, voterIndex)),
    renderDriftTicks(layout, points),
    renderDriftMarkers(layout, points, drifts),
    renderEventMarkers(layout, points, events),
    renderTimeAxis(layout, points),
    hoveredIndex !== null && renderVerticalLine(layout, "cursor", layout.scaleX(hoveredIndex + 0.5), MARGIN_TOP),
  );
}

// Draw an arrow as a quadratic Bézier curve that bends towards the origin. One that ends there is straight.
function renderEdge(source, target) {
  const divisor = target.x || target.y ? 7 : 2;
  const control = { x: (source.x + target.x) / divisor, y: (source.y + target.y) / divisor };
  const computeEndpoint = (node, gap) => {
    const fraction = (node.radius + gap) / Math.hypot(control.x - node.x, control.y - node.y);
    return [node.x + fraction * (control.x - node.x), node.y + fraction * (control.y - node.y)];
  };
  const path = `M${computeEndpoint(source, 2)}Q${control.x},${control.y} ${computeEndpoint(target, 11)}`;
  return createSvg("path", { class: "edge", "marker-end": "url(#arrow)", d: path });
}

function renderNode({ x, y, radius, labelPosition, guru: isGuru, weight }, voterIndex) {
  const circle = createSvg("circle", { cx: x, cy: y, r: radius });
  const weightText = `×${Number(weight.toFixed(1))}`;
  return [
    createSvg("g", { class: isGuru ? "node guru" : "node" }, circle, createSvg("text", { x, y }, voterIndex)),
    isGuru && createSvg("text", { class: "weight", ...labelPosition }, weightText),
  ];
}

function layOutCircle(nodes) {
  const maxWeight = Math.max(1, ...nodes.map(({ weight }) => weight));
  return nodes.map((node, index) => {
    const angle = (2 * Math.PI * index) / nodes.length - Math.PI / 2;
    const getPoint = (distance) => ({ x: distance * Math.cos(angle), y: distance * Math.sin(angle) });
    const radius = node.guru ? NODE_RADIUS + 9 * Math.sqrt(node.weight / maxWeight) : NODE_RADIUS;
    return { ...node, ...getPoint(GRAPH_RADIUS), radius, labelPosition: getPoint(GRAPH_RADIUS + radius + 18) };
  });
}

// Put the voter with the most votes at the origin, and the others in a column on each side, so that the width is fixed.
function layOutColumns(nodes) {
  const weights = nodes.map(({ weight }) => weight);
  const mainIndex = weights.indexOf(Math.max(...weights));
  const columnLength = Math.floor(nodes.length / 2);
  return nodes.map((node, index) => {
    if (index === mainIndex) return { ...node, x: 0, y: 0, radius: NODE_RADIUS + 9, labelPosition: { x: 0, y: -44 } };
    const rank = index < mainIndex ? index : index - 1;
    const side = rank < columnLength ? -1 : 1;
    const y = NODE_SPACING * ((rank % columnLength) - (columnLength - 1) / 2);
    const labelPosition = { x: side * (GRAPH_RADIUS + NODE_RADIUS + 18), y };
    return { ...node, x: side * GRAPH_RADIUS, y, radius: NODE_RADIUS, labelPosition };
  });
}

// Draw the voters, with an arrow from each one to its delegate in `role`.
function renderDelegationGraph(voters, role) {
  const layOutNodes = voters.length > MAX_CIRCLE_NODES ? layOutColumns : layOutCircle;
  const nodes = layOutNodes(voters.map((voter) => voter[role]));
  const arrowMarker = createSvg(
    "marker",
    { id: "arrow", viewBox: "0 0 6 6", refX: 2, refY: 3, markerWidth: 5, markerHeight: 5, orient: "auto" },
    createSvg("path", { d: "M0,0L6,3L0,6Z" }),
  );
  const width = 2 * (GRAPH_RADIUS + GRAPH_MARGIN);
  const height = Math.max(width, ...nodes.map(({ y }) => 2 * y + NODE_SPACING));
  const viewBox = `${-width / 2} ${-height / 2} ${width} ${height}`;
  return createSvg(
    "svg",
    { class: role, width, viewBox, role: "img", "aria-label": "Delegation graph" },
    arrowMarker,
    nodes.map((node, index) => node.delegate !== index && renderEdge(node, nodes[node.delegate])),
    nodes.map(renderNode),
  );
}
