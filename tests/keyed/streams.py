"""Streams of several tenants, and models that are quick to create."""

import numpy as np

from liquid_stream import KeyedClassifier, LiquidClassifier, Territories
from tests.streams import generate_blobs


def create_template(**settings):
    return LiquidClassifier(Territories(["means"]), n_voters=2, hidden=(8,), seed=0, **settings)


def create_keyed(**options):
    return KeyedClassifier(create_template(), "tenant", **options)


def generate_tenants(labels_by_tenant, row_count, seed=0):
    """Return (X, y) from three Gaussian classes, to which each tenant gives its own three labels."""
    X, classes = generate_blobs([0, 1, 2], row_count, seed)
    tenants = np.random.default_rng(seed + 1000).choice(list(labels_by_tenant), row_count).tolist()
    labels = [labels_by_tenant[tenant][class_index] for tenant, class_index in zip(tenants, classes, strict=True)]
    return X.assign(tenant=tenants), np.array(labels)


def export_keys(model):
    return {key: model.export_key(key) for key in model.statistics}
