"""The built-in metrics, by the names that users give them. A new one is a module, and a line in `CATALOG`."""

from collections.abc import Sequence
from dataclasses import dataclass

from bitwright.metrics.base import Metric
from bitwright.metrics.classification.agreement import agreement_metrics
from bitwright.metrics.classification.answers import AnswerMetric, finds_answers
from bitwright.metrics.classification.classes import ClassMetric
from bitwright.metrics.classification.entities import EntitiesMetric
from bitwright.metrics.classification.multilabel import MultilabelMetric
from bitwright.metrics.classification.rare import auc_alone, iou_alone, rare_class_metrics, rare_label_metrics
from bitwright.metrics.detection.average_precision import DetectionMetric
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.fitting import Fit, for_each_head, once
from bitwright.metrics.guess import Recognize
from bitwright.metrics.language.chat import ChatMetric, recognize_chat
from bitwright.metrics.language.ctc import CtcMetric
from bitwright.metrics.language.generation import recognize_generation
from bitwright.metrics.language.perplexity import PerplexityMetric
from bitwright.metrics.language.speech import generation_metrics
from bitwright.metrics.language.transducer import TransducerMetric, recognize_transducer
from bitwright.metrics.retrieval.rank import RankMetric
from bitwright.metrics.retrieval.search import SearchMetric
from bitwright.metrics.retrieval.similarity import SimilarityMetric
from bitwright.metrics.signals.audio import AudioMetric, recognize_voice
from bitwright.metrics.signals.error import ErrorMetric
from bitwright.metrics.signals.residual import residual_metrics


@dataclass(frozen=True)
class Entry:
    """One choice for `--metric`.

    Attributes:
        name: What the user writes.
        fit: Builds the metrics that the name stands for, from the evidence.
        recognize: For a task that is certain from the kind of model: says why a model has this task, or gives
            None. `--metric auto` asks it before it guesses from the outputs.
    """

    name: str
    fit: Fit
    recognize: Recognize | None = None


_search = for_each_head(SearchMetric, task="embedding")
_similarity = for_each_head(SimilarityMetric, task="embedding")
_classifier = for_each_head(ClassMetric, task="class", extras=(agreement_metrics, rare_class_metrics))


def _embedding(evidence: Evidence) -> Sequence[Metric]:
    """Keep the budget for both uses of an embedding."""
    return [*_search(evidence), *_similarity(evidence)]


def _classes_or_answers(evidence: Evidence) -> Sequence[Metric]:
    if finds_answers(evidence):
        return [AnswerMetric(evidence)]
    return _classifier(evidence)


CATALOG = (
    Entry("embedding", _embedding),
    Entry("class", _classes_or_answers),
    Entry("accuracy", for_each_head(ClassMetric, task="class", extras=(agreement_metrics,))),
    Entry("iou", for_each_head(iou_alone, task="class")),
    Entry("auc", for_each_head(auc_alone, task="class")),
    Entry("multilabel", for_each_head(MultilabelMetric, task="multilabel", extras=(rare_label_metrics,))),
    Entry("entities", for_each_head(EntitiesMetric, task="entities")),
    Entry("search", _search),
    Entry("similarity", _similarity),
    Entry("perplexity", once(PerplexityMetric)),
    Entry("generation", generation_metrics, recognize_generation),
    Entry("chat", once(ChatMetric), recognize_chat),
    Entry("error", once(ErrorMetric)),
    Entry("detection", once(DetectionMetric)),
    Entry("ctc", for_each_head(CtcMetric, task="ctc")),
    Entry("transducer", once(TransducerMetric), recognize_transducer),
    Entry("audio", for_each_head(AudioMetric, task="audio"), recognize_voice),
    Entry("rank", for_each_head(RankMetric, task="rank")),
    Entry("residual", residual_metrics),
)
ENTRIES = {entry.name: entry for entry in CATALOG}
NAMES = ("auto", *ENTRIES)
RECOGNIZERS = {entry.name: entry.recognize for entry in CATALOG if entry.recognize}
