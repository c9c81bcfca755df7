"""The scheduler's limits, which `sizing.py` works out from the model and the device."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class SchedulerLimits:
    """Costs are counted in tokens: 1 is the time that one more token with no context adds to a step."""

    blocks: int  # In the KV cache's pool.
    sequences: int  # --max-num-seqs
    step_tokens: int  # --max-num-batched-tokens
    prefill_beside_streams: int  # The cost of prefill in a step that streams are waiting on. It bounds their pause.
    embeddings: int  # The budget for embeddings that have been asked of the encoder and are not yet prefilled.
    draft_tokens: int = 0  # The most speculated tokens in one step, among all its sequences.
    step_overhead: int = 0  # What a step costs whatever its size. An accepted draft token saves that much.
    prefill_beside_items: int = 0  # If set, it replaces `prefill_beside_streams` while any embeddings are awaited.
    item_lead_tokens: int = 0  # Up to so many tokens before an item are prefilled only with its embeddings.
    # If set, the batch size past which throughput gains little. More sequences start only if all have room to grow.
    saturating: int = 0
    stream_share: int = 0  # If set, the most that one client's or request's streams may cost in a shared step.
    attention_context: int = 0  # If set, attending to a context of this length doubles a token's cost.
    read_context: int = 0  # If set, reading this many tokens from the KV cache costs 1.
    spare_embeddings: int = 0  # Extra budget, so that small prompts need not wait for a far larger one's embeddings.
    awaited_pages: int = 0  # If set, the most KV tokens that several PDFs may reserve for pages that are yet to come.
    patience: int = 1000  # The steps for which later arrivals may pass a sequence that waits for KV blocks.
    windows: tuple[int, ...] = (0,)  # The sliding window of each group of layers with a block table. 0 is none.
    scales: tuple[int, ...] = ()  # If set, each group's blocks hold this multiple of the usual number of tokens.
    state_slots: int = 0  # If set, the model has recurrent layers, whose state has a pool of so many slots.
    late_row_cost: float = 1  # Past `step_overhead` rows, reading the weights hides none of a row's arithmetic.
    sampled_rows: int = 0  # If set, the most rows of logits that a step has memory for.
    ngram_drafts: bool = False  # --speculative ngram
    draft_slowdown: float = 1  # How much longer a step takes with any draft, which rules out overlap and CUDA graphs.
    draft_streams: int = 0  # With more streams than this, drafts gain less than proposing them costs.

    def pages_ahead(self, page_tokens: int) -> int:
        """How many of a prompt's PDF pages to ask for at a time. Two let the tower work while the decoder does.

        The encoder draws them one by one, and any may be slow or hang, so a PDF must not hold the budget for them all.
        """
        return max(self.spare_embeddings // 2 // page_tokens, 2)

    def token_cost(self, context: int) -> float:
        return 1 + context / self.attention_context if self.attention_context else 1

    def read_cost(self, context: int) -> float:
        """A sequence pays this once in a step, however many of its tokens the step computes."""
        return context / self.read_context if self.read_context else 0


def with_fair_shares(limits: SchedulerLimits, on_cpu: bool, hidden: int) -> SchedulerLimits:
    """Add the limits that keep one client from slowing the others. `hidden` is the decoder's width.

    A layer has about 6 * hidden^2 weights, and attending to one token of context takes 2 * hidden products, so the two
    cost about the same at a context of several times `hidden`. Reading keys and values from memory costs more than
    that on a CPU. A GPU's steps are short at any context, so there only rows are counted.
    """
    if not on_cpu:
        return replace(limits, stream_share=limits.saturating)
    width = max(hidden, 512)  # Below this, a step's fixed cost outweighs both.
    return replace(limits, stream_share=32, attention_context=6 * width, read_context=3 * width // 2)
