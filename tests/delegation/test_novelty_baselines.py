from liquid_stream import LiquidClassifier
from liquid_stream.datasets import load_stream


def test_novelty_of_a_stored_context_does_not_rise_while_a_memorised_one_is_recalled():
    digits = load_stream("split-digits").prolonged(5)
    model = LiquidClassifier(seed=0)
    for X, y in digits.batches(32):
        model.learn_many(X, y)
    stored_contexts = digits.test[1:]
    novelty_before = [model.explain_many(context.X).novelty.mean() for context in stored_contexts]
    for X, y in digits.train[0].batches(32):
        model.learn_many(X, y)
    assert model.drifts[-1].kind == "recalled"
    for context, before in zip(stored_contexts, novelty_before, strict=True):
        assert model.explain_many(context.X).novelty.mean() < before + 0.1
        assert model.explain_many(16 - context.X).novelty.mean() > 0.9
