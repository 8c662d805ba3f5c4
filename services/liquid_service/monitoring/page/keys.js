// The cards of a service with a model per key.

const SOURCE_DESCRIPTIONS = { shared: "follow the shared model", translated: "translate it", own: "use their own model" };

function renderKeyList(entries, renderValue, emptyMessage) {
  if (!entries.length) return renderNote("p", emptyMessage);
  const renderItem = ([key, value]) => createHtml("li", "", createHtml("span", "name", key), renderValue(value));
  return createHtml("ul", "", entries.map(renderItem));
}

function renderKeyHeadline({ key_count, drifting_count }) {
  const subject = createHtml("b", "expert", `${formatCount(key_count)} ${key_count === 1 ? "key" : "keys"}`);
  const driftSentence = `${formatCount(drifting_count)} ${drifting_count === 1 ? "is" : "are"} drifting.`;
  return [subject, ` ${key_count === 1 ? "has" : "have"} a model. `, drifting_count > 0 && driftSentence];
}

function renderKeyTiles({ key_count, max_keys, drift_count, drifting_count }) {
  return [
    renderTile("Keys", formatCount(key_count), `of at most ${formatCount(max_keys)}`, key_count < max_keys ? "" : "error"),
    renderTile("Drifting keys", formatCount(drifting_count), `total drifts: ${formatCount(drift_count)}`),
  ];
}

function renderDelegatingKeys({ is_shared, source_counts, delegating }) {
  if (!is_shared) return renderNote("p", "The keys are isolated, so none delegates. See --shared-model.");
  const counts = Object.entries(source_counts).map(([source, count]) => `${formatCount(count)} ${SOURCE_DESCRIPTIONS[source]}`);
  return [renderNote("p", counts.join(" · ")), renderKeyList(delegating, renderMeter, "No key has a model yet.")];
}

// `keys` is null without key_field. The keys have no common voters, so the cards about voters are hidden.
function updateKeyCards(keys) {
  getElement("key-cards").hidden = !keys;
  for (const element of document.querySelectorAll(".single-model")) element.hidden = Boolean(keys);
  if (!keys) return;
  const renderDriftAge = (rowCount) => renderNote("span", `${formatCount(rowCount)} rows ago`);
  updateElement("worst-keys", renderKeyList(keys.worst, renderMeter, "No key has enough scored rows yet."));
  updateElement("drifting-keys", renderKeyList(keys.drifting, renderDriftAge, "No key has drifted recently."));
  updateElement("delegating-keys", renderDelegatingKeys(keys));
}
