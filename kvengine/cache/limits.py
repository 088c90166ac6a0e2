"""How much a worker can hold, and how large its steps may be."""

from dataclasses import dataclass

from kvrelay.blocks import blocks_for

MOST_DRAFTS = 11  # For one stream, in one step.


@dataclass(frozen=True)
class Limits:
    block_size: int
    num_blocks: int
    max_sequences: int
    max_step_tokens: int
    # By cache group, the blocks that host memory holds, and those that the disk does.
    tier_blocks: tuple[tuple[int, int], ...] = ()
    # The bounded cache group, if the model has one: its pool, in blocks of a window or slots of state.
    bounded_blocks: int = 0
    window: int = 0  # 0 if that group holds state.
    checkpoint_tokens: int = 256  # Of a reply, between two checkpoints of its state.
    speculates: bool = False
    lora_slots: int = 0

    @property
    def has_state(self) -> bool:
        return bool(self.bounded_blocks) and not self.window

    @property
    def blocks_per_place(self) -> int:
        """The most that one stream holds of the bounded group, with two steps in flight."""
        if not self.window:
            return 1
        ahead = 2 * (1 + MOST_DRAFTS * self.speculates)
        return blocks_for(self.window - 1, self.block_size) + 1 + blocks_for(ahead, self.block_size)

    @property
    def blocks_to_resume(self) -> int:
        """A prompt can go on after a block if the bounded group has cached so many, up to that one."""
        return blocks_for(self.window - 1, self.block_size) if self.window else int(self.has_state)

    @property
    def blocks_for_prompts(self) -> int:
        """What prompts hold beyond that, all together: two steps' chunks, or the checkpoint of a hit."""
        return blocks_for(2 * self.max_step_tokens, self.block_size) if self.window else 1

    @property
    def prompt_margin(self) -> int:
        """A chat's next turn may not share the last few tokens of this one's prompt, such as `<think>`."""
        return max(1, self.checkpoint_tokens // 8)
