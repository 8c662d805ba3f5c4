"""Keep a `KeyedClassifier` equal to a directory of published models."""

import logging
import threading

from liquid_service.published.directory import ModelDirectory
from liquid_stream import KeyedClassifier

logger = logging.getLogger(__name__)


class ModelLoader:
    """Imports the models that have changed into `classifier`, and deletes the keys whose directory was deleted."""

    def __init__(self, directory: ModelDirectory, classifier: KeyedClassifier) -> None:
        self.classifier = classifier
        self._directory = directory
        self._keys_by_digest: dict[str, str] = {}
        self._versions_by_digest: dict[str, int] = {}
        self._errors_by_digest: dict[str, str] = {}

    @property
    def version(self) -> int:
        """The sum of the loaded versions, which is the same in every process that has loaded the same files."""
        return sum(self._versions_by_digest.values())

    @property
    def errors(self) -> list[str]:
        """The reason for each key whose latest model could not be loaded."""
        return list(self._errors_by_digest.values())

    def load_changes(self, stop_event: threading.Event) -> bool:
        """Return whether `classifier` changed. Raise `OSError`, with no change, if the directory cannot be listed.

        A key whose model cannot be loaded keeps its previous one, and is tried again in the next call.
        """
        versions = self._directory.list_versions()
        deleted_digests = self._keys_by_digest.keys() - versions.keys()
        for digest in deleted_digests:
            self.classifier.delete_key(self._keys_by_digest.pop(digest))
            del self._versions_by_digest[digest]
        for digest in self._errors_by_digest.keys() - versions.keys():
            del self._errors_by_digest[digest]
        has_changed = bool(deleted_digests)
        for digest, version in sorted(versions.items()):
            if stop_event.is_set():
                break
            if version == self._versions_by_digest.get(digest):
                self._errors_by_digest.pop(digest, None)
            elif version:
                has_changed |= self._load_model(digest)
        return has_changed

    def _load_model(self, digest: str) -> bool:
        try:
            model = self._directory.read_model(digest)
            self.classifier.import_key(model.key, model.data)
        except (OSError, ValueError) as error:
            message = f"the model in {self._directory.root}/{digest} cannot be loaded: {error}"
            if message != self._errors_by_digest.get(digest):
                logger.warning("Retrying, because %s", message)
            self._errors_by_digest[digest] = message
            return False
        self._errors_by_digest.pop(digest, None)
        self._keys_by_digest[digest] = model.key
        self._versions_by_digest[digest] = model.version
        return True
