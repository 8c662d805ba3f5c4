"""Events of tenants whose labels contradict each other, and the models that the library learns from them."""

import random
from collections import defaultdict

from liquid_service.training.keyed_updater import MIN_STEP_ROWS, STEP_FRACTION
from liquid_stream import KeyedClassifier, LiquidClassifier

TENANTS = ("acme", "../../globex", "Ünïcode/ \n", 7)


def get_true_label(tenant, amount):
    """Neighbouring tenants have opposite rules, and each tenant has its own labels."""
    index = TENANTS.index(tenant)
    return f"{'high' if (amount > 0) == (index % 2 == 0) else 'low'}-{index}"


def generate_events(event_count, seed=0, tenants=TENANTS, labelled_fraction=0.8):
    """Return events of `tenants` in a random order."""
    rng = random.Random(seed)
    events = []
    for _ in range(event_count):
        tenant = rng.choice(tenants)
        amount = rng.choice((-1, 1)) * rng.uniform(1, 2)
        event = {"tenant": tenant, "amount": amount, "channel": rng.choice("abc")}
        if rng.random() < labelled_fraction:
            event["label"] = get_true_label(tenant, amount)
        events.append(event)
    return events


def split_event(event, event_id):
    """Return the event with an id and without its label, and the late label for it."""
    row = {"id": event_id} | event
    label = row.pop("label")
    return row, {"id": event_id, "tenant": event["tenant"], "label": label}


def run_library_loop(events, initial_model=None):
    """Apply `events` in the steps for equal timestamps. Return the model, and the unlabelled events' probabilities."""
    model = KeyedClassifier(initial_model or LiquidClassifier(seed=0), "tenant")
    partial_steps = defaultdict(list)
    probabilities = []
    for event in events:
        row = {name: value for name, value in event.items() if name != "label"}
        if "label" not in event:
            probabilities.append(model.predict_proba_one(row))
            continue
        tenant = event["tenant"]
        step = partial_steps[tenant]
        step.append((row, event["label"]))
        rows_learned = model.get_statistics(tenant).rows_learned if model.has_key(tenant) else 0
        if len(step) >= max(MIN_STEP_ROWS, STEP_FRACTION * rows_learned):
            model.learn_many([row for row, _ in step], [label for _, label in step])
            step.clear()
    return model, probabilities


def export_models(model):
    return {key: model.export_key(key) for key in model.statistics}


def read_published_models(directory):
    models = map(directory.read_model, directory.list_versions())
    return {model.key: model.data for model in models}
