"""Delegation by class: an inactive voter delegates a class when new labels contradict its mixture components."""

import numpy as np

from ..._jit.dispatcher import kernel
from ..._jit.gemm import multiply_matrices
from ..._jit.struct import JitStruct
from ...learners.mixture.gaussian_mixture import GaussianMixture, score_component
from ...learners.mixture.gaussians import expand_quadratic_terms
from ...numerics.arrays import Array, pad_array

HARM_THRESHOLD = 0.12
"""A class is delegated when its components add errors on this fraction of the new rows that they match."""
OVERLAP_THRESHOLD = 0.12
"""The student predicts for a voter while that voter's components have this share of the posterior of new rows."""
RELABEL_THRESHOLD = 0.42
"""Rows with a label that a voter never learned are usually a new class that resembles an old one. They count as
relabelled inputs only if about half of them are more likely under the voter's components than under the student's."""
CANDIDATES_PER_VOTER = 3
"""The number of each voter's nearest components that are scored for a row."""
EVIDENCE_WINDOW_ROWS = 64
EVIDENCE_WINDOW_ROWS_PER_CLASS = 16
"""The time constant of the evidence is EVIDENCE_WINDOW_ROWS plus this many rows per class."""
MIN_EVIDENCE_ROWS = 16
"""A voter's delegations do not change on fewer matched rows than this."""
MIN_RELABEL_TESTS = 32
"""Relabelling is not inferred from fewer rows than this."""
MIN_RELATIVE_CLASS_WEIGHT = 0.05
"""A class below this fraction of the weight of a voter's largest class counts as not learned by that voter: it is a few
rows from just after a drift."""
MIN_STUDENT_WEIGHT = 1000
"""A student with less weight fits rows worse than any established component does, so relabelling is not tested."""
OVERLAP_HYSTERESIS = 0.6
HARM_HYSTERESIS = 0.7
"""The threshold for staying in a state relative to that for entering it, so that noise does not toggle the state."""

# Decayed row counts for one voter and one class. A voter wins a row if its best component has a higher likelihood than
# the student's.
EVIDENCE_DTYPE = np.dtype(
    [
        ("match_count", float),  # rows for which the voter's best component has this class
        ("harm_count", float),  # the errors that the voter adds, less those that it corrects, on the overlapping rows
        ("overlap_count", float),  # its posterior share against the student of the matched rows whose label it knows
        ("relabel_test_count", float),  # matched rows that were tested for relabelling
        ("relabel_count", float),  # tested rows that the voter wins, with a label that it has not learned
    ]
)


class ClassConflicts(JitStruct):
    """Tracks conflicts between the inactive voters' components and the current labels.

    Attributes
    ----------
    class_delegates : ndarray of shape (n_voters, n_classes)
        The voter to which each voter has delegated each class, or -1.
    evidence : ndarray of EVIDENCE_DTYPE, shape (n_voters, n_classes)
    overlaps_student : ndarray of shape (n_voters,)
        Whether the student is learning the same inputs as the voter, and so has the more recent net for them.
    """

    class_delegates = np.zeros((0, 0), np.int64)
    evidence = np.zeros((0, 0), EVIDENCE_DTYPE)
    overlaps_student = np.zeros(0, bool)

    def __init__(self, n_voters: int) -> None:
        self.class_delegates = pad_array(self.class_delegates, n_voters)
        self.evidence = pad_array(self.evidence, n_voters)
        self.overlaps_student = pad_array(self.overlaps_student, n_voters)

    def resize_classes(self, n_classes: int) -> None:
        self.class_delegates = pad_array(self.class_delegates, n_classes, 1, -1)
        self.evidence = pad_array(self.evidence, n_classes, 1)

    def reset_for_student(self, student: int) -> None:
        """Revoke the class delegations of `student`, and clear the evidence for all voters."""
        self.class_delegates[student] = -1
        self.evidence[:] = 0
        self.overlaps_student[:] = False

    def apply_delegations(self, mixture: GaussianMixture, student: int) -> Array:
        """Suppress the components of delegated classes, and return the delegation graph, of shape (n_voters,).

        A voter delegates to `student` if it overlaps the student or has no components. Otherwise it delegates once its
        delegated classes hold most of its weight. Classes are only ever delegated to the student, which delegates
        none, so the graph has no cycles.
        """
        components = mixture.active_components
        components["is_suppressed"][:] = self.class_delegates[components["voter"], components["class_index"]] >= 0
        n_voters = len(self.class_delegates)
        delegates = np.arange(n_voters)
        class_weights, _ = self._sum_component_weights(mixture)
        for voter, weights in enumerate(class_weights):
            weight_by_delegate = np.bincount(self.class_delegates[voter] + 1, weights, n_voters + 1)[1:]
            if not weights.any() or self.overlaps_student[voter]:
                delegates[voter] = student
            elif weight_by_delegate.sum() > weights.sum() / 2:
                delegates[voter] = weight_by_delegate.argmax()
        return delegates

    @kernel
    def _sum_component_weights(self, mixture: GaussianMixture) -> tuple[Array, Array]:
        """Return the components' total weights, with shapes (n_voters, n_classes) and (n_voters,)."""
        class_weights = np.zeros(self.class_delegates.shape)
        territory_weights = np.zeros(len(self.class_delegates))
        for component in mixture.components[: mixture.component_count]:
            class_weights[component.voter, component.class_index] += component.weight
            territory_weights[component.voter] += component.weight
        return class_weights, territory_weights

    @kernel
    def update_evidence(
        self,
        mixture: GaussianMixture,
        points: Array,
        y: Array,
        student: int,
        inverse_temperature: float,
        is_training: bool,
    ) -> bool:
        """Compare the other voters' components with the student's, and return whether any delegation changed.

        Parameters
        ----------
        points : ndarray of shape (n_rows, n_directions)
        y : ndarray of shape (n_rows,)
            Class indices, with -1 for an unknown label.
        inverse_temperature
            The factor on the mixture's log-likelihoods.
        is_training
            Whether the student has learned these rows. Only then can a voter begin to overlap it.
        """
        class_weights, territory_weights = self._sum_component_weights(mixture)
        evidence = self.evidence
        quadratic_forms = mixture.quadratic_forms
        components = mixture.components
        n_voters, n_classes = class_weights.shape

        block_decay = np.exp(-len(y) / (EVIDENCE_WINDOW_ROWS + EVIDENCE_WINDOW_ROWS_PER_CLASS * n_classes))
        min_class_weights = np.zeros(n_voters)
        for voter in range(n_voters):
            for c in range(n_classes):
                min_class_weights[voter] = max(
                    min_class_weights[voter], MIN_RELATIVE_CLASS_WEIGHT * class_weights[voter, c]
                )
                counts = evidence[voter, c]
                decay = block_decay if counts.match_count > 1e-20 else 0.0
                counts.match_count *= decay
                counts.harm_count *= decay
                counts.overlap_count *= decay
                counts.relabel_test_count *= decay
                counts.relabel_count *= decay

        dot_products = multiply_matrices(points, mixture.means)
        terms = np.empty(quadratic_forms.shape[1], np.float32)
        distances = np.empty((n_voters, CANDIDATES_PER_VOTER))
        candidates = np.empty((n_voters, CANDIDATES_PER_VOTER), np.int64)
        best_scores = np.empty(n_voters)
        best_classes = np.empty(n_voters, np.int64)
        for row in range(len(y)):
            # 1. Find each voter's nearest components, by insertion sort.
            distances[:] = np.inf
            for component in range(mixture.component_count):
                voter = components[component].voter
                distance = components[component].half_squared_norm - dot_products[row, component]
                rank = CANDIDATES_PER_VOTER - 1
                if distance < distances[voter, rank]:
                    while rank and distance < distances[voter, rank - 1]:
                        distances[voter, rank] = distances[voter, rank - 1]
                        candidates[voter, rank] = candidates[voter, rank - 1]
                        rank -= 1
                    distances[voter, rank] = distance
                    candidates[voter, rank] = component

            # 2. Select the one with the highest weighted likelihood.
            expand_quadratic_terms(points[row], terms)
            for voter in range(n_voters):
                best_scores[voter] = -np.inf
                best_classes[voter] = -1
                for i in range(CANDIDATES_PER_VOTER):
                    if distances[voter, i] < np.inf:
                        component = candidates[voter, i]
                        _, log_likelihood = score_component(quadratic_forms, components, component, terms)
                        score = log_likelihood + np.log(components[component].weight / territory_weights[voter])
                        if score > best_scores[voter]:
                            best_scores[voter] = score
                            best_classes[voter] = components[component].class_index

            # 3. Count the outcome against the student.
            label = y[row]
            for voter in range(n_voters):
                if voter == student or best_classes[voter] < 0:
                    continue
                counts = evidence[voter, best_classes[voter]]
                is_tested = territory_weights[student] >= min(territory_weights[voter] / 2, MIN_STUDENT_WEIGHT)
                counts.match_count += 1
                if is_tested:
                    counts.relabel_test_count += 1
                is_known_label = label >= 0 and class_weights[voter, label] > min_class_weights[voter]
                if is_known_label:
                    log_odds = inverse_temperature * (best_scores[voter] - max(best_scores[student], -1e30))
                    counts.overlap_count += 1 / (1 + np.exp(min(-log_odds, 30.0)))
                if best_scores[voter] > best_scores[student]:
                    if is_known_label:
                        counts.harm_count += int(best_classes[student] == label) - int(best_classes[voter] == label)
                    elif is_tested:
                        counts.relabel_count += 1
        return self._resolve_conflicts(class_weights, territory_weights, student, is_training)

    @kernel
    def _resolve_conflicts(
        self, class_weights: Array, territory_weights: Array, student: int, is_training: bool
    ) -> bool:
        """Update `overlaps_student` and `class_delegates` from the evidence, and return whether either changed."""
        evidence = self.evidence
        class_delegates = self.class_delegates
        overlaps_student = self.overlaps_student
        has_changed = False
        for voter in range(len(class_weights)):
            match_count = harm_count = overlap_count = relabel_count = 0.0
            test_count = 1.0
            for counts in evidence[voter]:
                match_count += counts.match_count
                harm_count += counts.harm_count
                overlap_count += counts.overlap_count
                test_count += counts.relabel_test_count
                relabel_count += counts.relabel_count
            if match_count < MIN_EVIDENCE_ROWS:
                continue

            was_overlapping = overlaps_student[voter]
            overlap_threshold = OVERLAP_THRESHOLD * (OVERLAP_HYSTERESIS if was_overlapping else 1)
            is_overlapping = (is_training or was_overlapping) and overlap_count / match_count > overlap_threshold
            if is_overlapping != was_overlapping:
                overlaps_student[voter] = is_overlapping
                has_changed = True

            relabel_rate = relabel_count / test_count
            is_relabelled = test_count > MIN_RELABEL_TESTS and relabel_rate > RELABEL_THRESHOLD + 0.5 / np.sqrt(
                test_count
            )
            # A student with far more weight wins rows from any component, so the threshold is lowered in proportion.
            weight_ratio = max(1.0, territory_weights[student] / territory_weights[voter])
            is_still_relabelled = relabel_rate > RELABEL_THRESHOLD / weight_ratio
            for c in range(class_weights.shape[1]):
                counts = evidence[voter, c]
                delegate = class_delegates[voter, c]
                # One class has few rows, so its rate is shrunk towards that of the whole voter.
                prior_harm_count = MIN_EVIDENCE_ROWS * harm_count / match_count
                harm_rate = (counts.harm_count + prior_harm_count) / (counts.match_count + MIN_EVIDENCE_ROWS)
                expected_match_count = match_count * class_weights[voter, c] / territory_weights[voter]
                is_matched = 2 * counts.match_count > expected_match_count + 1
                if delegate < 0 and is_matched and (harm_rate > HARM_THRESHOLD or is_relabelled):
                    class_delegates[voter, c] = student
                    has_changed = True
                elif delegate == student and harm_rate < HARM_HYSTERESIS * HARM_THRESHOLD and not is_still_relabelled:
                    class_delegates[voter, c] = -1
                    has_changed = True
        return has_changed
