"""Ranks the tools of a large catalog by relevance to a query."""

import re
import threading
from collections.abc import Callable
from functools import lru_cache
from itertools import batched
from typing import Any

lazy import numpy

from fsm_tooluse._extras import require_extra
from fsm_tooluse._tools.tool import Tool
from fsm_tooluse.llm._schemas.portable import build_portable_schema, list_nodes
from fsm_tooluse.llm._schemas.specs import ToolCollection, list_tools
from fsm_tooluse.llm._schemas.tokenizer import split_name, tokenize_text

type EmbedFunction = Callable[[list[str]], Any]

# Term frequency multipliers, relative to the parameter text.
_NAME_WEIGHT = 3
_DESCRIPTION_WEIGHT = 2
# Above the usual 1.2, so that term saturation does not cancel those weights.
_BM25_K1 = 2.5
# A prefix of this length matches words with different stems, such as "analysis" and "analyze".
_PREFIX_LENGTH = 4
# Stop words that are kept because they distinguish names such as `turn_on` and `turn_off`.
_KEPT_STOPWORDS = {"on", "off", "up", "down", "out", "all", "before", "after", "who", "now"}
_VECTOR_WEIGHT = 0.75
_MAX_SENTENCES = 8
_MAX_SUBSCHEMAS = 200
_EMBED_BATCH_SIZE = 256
_SENTENCE_END = re.compile(r"(?<=[.?!;])\s+|(?<=[。？！；\n])")


class ToolIndex:
    """Ranks tools by BM25 over their names, descriptions and parameters.

    These are weighted 3, 2 and 1, and an exact name ranks first. English is stemmed. Chinese,
    Japanese, Korean and Thai are matched by characters and bigrams. A query is scored whole and by
    each of its last eight sentences, since it may need several tools. With `embed`, similarity is
    75% of the score, and tools are embedded 256 at a time. The index is immutable and thread-safe.

    Args:
        tools: A runtime, or a collection of tools. Tools registered later are not indexed.
        embed: Maps a list of texts to one vector each. Cosine similarity is blended into the score.
    """

    def __init__(self, tools: ToolCollection, embed: EmbedFunction | None = None) -> None:
        with require_extra("search"):
            import bm25s  # type: ignore[import-untyped]
            import Stemmer  # type: ignore[import-not-found]

        self._tools = list_tools(tools)
        self._indexes = {tool.name: index for index, tool in enumerate(self._tools)}
        self._stopwords = frozenset(bm25s.stopwords.STOPWORDS_EN_PLUS) - _KEPT_STOPWORDS
        self._stemmer = Stemmer.Stemmer("english")
        self._stemmer_lock = threading.Lock()
        self._get_word_terms = lru_cache(maxsize=65536)(self._compute_word_terms)
        self._embed = embed
        if not self._tools:
            return
        self._bm25 = bm25s.BM25(k1=_BM25_K1)
        self._bm25.index([self._build_document(tool) for tool in self._tools], show_progress=False)
        if embed:
            texts = [f"{split_name(tool.name)}: {tool.description}" for tool in self._tools]
            batches = map(list, batched(texts, _EMBED_BATCH_SIZE, strict=False))
            vectors = [self._embed_normalized(embed, batch) for batch in batches]
            self._vectors = numpy.vstack(vectors)

    def search(self, query: str, k: int = 10) -> list[Tool]:
        """Return up to `k` tools, best first. Without `embed`, each shares a term with `query`."""
        if k < 0:
            raise ValueError(f"k must be at least 0, not {k}")
        if not self._tools or not query.strip():
            return []
        sentences = [part for part in _SENTENCE_END.split(query) if part.strip()]
        sentences = sentences[-_MAX_SENTENCES:] if len(sentences) > 1 else []
        rows = self._compute_scores([query, *sentences])
        # A query may contain several tasks, so add each tool's best single-sentence score.
        scores = rows[0] + rows[1:].max(axis=0, initial=0)
        if (exact_match := self._indexes.get(query.strip())) is not None:
            scores[exact_match] = scores.max() + 1
        # Sorting dominates for a large index, so sort only the top-k candidates.
        threshold = numpy.partition(scores, -k)[-k] if 0 < k < len(scores) else 0
        (top,) = ((scores >= threshold) & (True if self._embed else scores > 0)).nonzero()
        return [self._tools[i] for i in top[(-scores[top]).argsort(kind="stable")[:k]]]

    def _compute_scores(self, texts: list[str]) -> Any:
        """Return a matrix of scores in [0, 1], with a row per text and a column per tool."""
        bm25 = self._bm25
        queries = [bm25.get_tokens_ids([*dict.fromkeys(self._extract_terms(t))]) for t in texts]
        keywords = _scale_rows(numpy.array([bm25.get_scores_from_ids(ids) for ids in queries]))
        if not self._embed:
            return keywords
        # `einsum` avoids the BLAS threads of `@`, which slow small products on a loaded machine.
        query_vectors = self._embed_normalized(self._embed, texts)
        similarity = numpy.einsum("qd,td->qt", query_vectors, self._vectors)
        similarity = _scale_rows(similarity - similarity.min(axis=1, keepdims=True))
        return (1 - _VECTOR_WEIGHT) * keywords + _VECTOR_WEIGHT * similarity

    def _embed_normalized(self, embed: EmbedFunction, texts: list[str]) -> Any:
        vectors = numpy.array(list(embed(texts)), dtype="float32")
        if vectors.ndim != 2 or len(vectors) != len(texts) or not numpy.isfinite(vectors).all():
            raise ValueError(
                f"embed must return one vector of finite numbers for each text: for {len(texts)} "
                f"texts it returned the shape {vectors.shape}"
            )
        return vectors / numpy.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)

    def _build_document(self, tool: Tool) -> list[str]:
        parameters: list[object] = []
        for node in list_nodes(build_portable_schema(tool))[:_MAX_SUBSCHEMAS]:
            parameters += [*node.get("properties", ()), node.get("description", "")]
            parameters += node.get("enum", ())
        return (
            (self._extract_terms(tool.name) or [tool.name]) * _NAME_WEIGHT
            + self._extract_terms(tool.description) * _DESCRIPTION_WEIGHT
            + self._extract_terms(" ".join(map(str, parameters)))
        )

    def _extract_terms(self, text: str) -> list[str]:
        words = (word for word in tokenize_text(text) if word not in self._stopwords)
        return [term for word in words for term in self._get_word_terms(word)]

    def _compute_word_terms(self, word: str) -> tuple[str, ...]:
        with self._stemmer_lock:
            stem = self._stemmer.stemWord(word)
        return (stem, f"{stem[:_PREFIX_LENGTH]}*") if len(stem) >= _PREFIX_LENGTH else (stem,)


def _scale_rows(rows: Any) -> Any:
    return rows / rows.max(axis=1, keepdims=True).clip(min=1e-12)
