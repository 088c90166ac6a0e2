"""The parameters that no worker sees, since they only say how tokens become a reply."""

from typing import NamedTuple, Self

from kvrelay.v1 import inference_pb2 as pb


class ReplyOptions(NamedTuple):
    stop: list[str]
    stop_token_ids: frozenset[int]  # The request's own, without the model's.
    include_stop_str_in_output: bool
    include_reasoning: bool
    skip_special_tokens: bool
    spaces_between_special_tokens: bool
    pattern_sizes: range  # For repetition detection, which is off if there are none.
    min_count: int
    return_token_ids: bool

    @classmethod
    def of(cls, params: pb.SamplingParams) -> Self:
        detection = params.repetition_detection
        return cls(
            list(params.stop),
            frozenset(params.stop_token_ids),
            params.include_stop_str_in_output,
            params.include_reasoning or not params.HasField("include_reasoning"),
            params.skip_special_tokens or not params.HasField("skip_special_tokens"),
            params.spaces_between_special_tokens or not params.HasField("spaces_between_special_tokens"),
            range(max(1, detection.min_pattern_size), detection.max_pattern_size + 1),
            detection.min_count,
            params.return_token_ids,
        )
