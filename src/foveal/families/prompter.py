"""The base class for a family's prompt format and media sizing. Nothing here may load torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from foveal.checkpoint import Checkpoint
from foveal.errors import InvalidRequest, StartupError
from foveal.families.clips import clip
from foveal.placeholders import Replacement
from foveal.records import Array, Header, Layout, Media, Modality, Options, Plan, Positions, Prompt


@dataclass(frozen=True, slots=True)
class Option:
    """One of the `mm_processor_kwargs` that a family takes, with its bounds."""

    kind: type[bool | int | float]
    low: float = 0
    high: float = 1


@dataclass(frozen=True, slots=True)
class WorstCase:
    """The media item that needs the most memory, from which the services size their memory at start-up."""

    header: Header
    tile_tokens: int | None = None  # The tokens in the item's largest tile. None if the whole item is one tile.
    extras: dict[str, Array] = field(default_factory=dict)  # Extra arrays that the item's plan or the tower requires.


class Prompter:
    """How a family turns media items into prompt tokens.

    The base class serves a text-only model. A multimodal family sets `placeholders`, and implements `plan`,
    `replacement` and `worst_case`.
    """

    # The text or token ids that mark an item in the rendered prompt, until `replacement` expands them.
    placeholders: Mapping[Modality, str | tuple[int, ...]] = {}
    options: Mapping[str, Option] = {}
    chat_template: str | None = None  # Overrides the checkpoint's chat template.
    template_takes_parts = False  # Whether the template reads a message as a list of parts, or as one string.
    stop_tokens: tuple[str, ...] = ()  # Stop tokens that the checkpoint's configs leave out.
    # Whether attention is bidirectional within each contiguous run of an item's embeddings, as in Gemma 3.
    two_way = False
    needs_expansions = False  # Whether an image's plan comes from the encoder, in `Media.expansion`.
    other_modalities = "this model takes no {}s"  # Why an item is refused if its modality has no placeholder.

    def __init__(self, checkpoint: Checkpoint) -> None:
        """Read only configs here. The encoder and LLM services also build a Prompter, and they load no tokenizer."""
        self.checkpoint = checkpoint

    def plan(self, media: Media, options: Options) -> Plan:
        """Decide an item's sizes and token count from its header. `options` has only the given options, validated."""
        raise NotImplementedError

    def replacement(self, media: Media, plan: Plan, index: int) -> Replacement:
        """The tokens that replace an item's placeholder. `index` counts the prompt's earlier items of its modality."""
        raise NotImplementedError

    def worst_case(self, modality: Modality, options: Options) -> WorstCase:
        raise NotImplementedError

    def plan_embeddings(self, media: Media, options: Options) -> Plan:
        """Plan precomputed embeddings whose source size is unknown. Override this if their count is enough."""
        raise media.refuse("is given as embeddings, so this model needs the size that they were made from.")

    def layout(self, plan: Plan) -> Layout:
        """What clients are told of a plan, so that they can map boxes and tiles back to their picture."""
        return Layout(plan.sizes[-1] if plan.sizes else None)

    def is_bidirectional(self, modality: Modality) -> bool:
        """Override this if `two_way` holds for only some modalities."""
        return self.two_way

    def positions(self, prompt: Prompt, media: Sequence[Media]) -> Positions | None:
        """Rotary positions, if they are not 0, 1, 2 and so on."""
        return None

    # The services call the methods below. A family does not normally override them.

    def check_options(self, options: Options) -> Options:
        for name, value in options.items():
            if not (option := self.options.get(name)):
                known = ", ".join(sorted(self.options)) or "none"
                raise InvalidRequest(f"This model has no option {name[:60]!r}. It has: {known}.", "mm_processor_kwargs")
            kinds = (int, float) if option.kind is float else (option.kind,)
            if type(value) not in kinds or not option.low <= value <= option.high:
                bounds = f"{'a whole' if option.kind is int else 'a'} number from {option.low} to {option.high}"
                wanted = "true or false" if option.kind is bool else bounds
                raise InvalidRequest(f"The option {name} must be {wanted}.", "mm_processor_kwargs")
        return {name: self.options[name].kind(value) for name, value in options.items()}

    def default_options(self, options: Options) -> Options:
        try:
            return self.check_options(options)
        except InvalidRequest as error:
            raise StartupError(f"--mm-processor-kwargs cannot be used. {error}") from None

    def plan_item(self, media: Media, options: Options) -> Plan:
        """Plan a media item or precomputed embeddings. The plan records its options, so they are part of its id."""
        media, first_frame = clip(media)
        options = self.check_options(options | media.options)
        header = media.header
        source_known = header.width or header.samples
        plan = (
            self.plan(media, options) if source_known or not header.embeddings else self.plan_embeddings(media, options)
        )
        if header.embeddings and header.embeddings != plan.tokens:
            raise media.refuse(f"has {header.embeddings} embeddings, but this model makes {plan.tokens} for it.")
        return replace(plan, frames=tuple(first_frame + each for each in plan.frames), options=options | plan.options)
