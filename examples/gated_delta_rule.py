"""Call the kernels without a model: a packed forward and backward pass, then one decode step from the final states.

python examples/gated_delta_rule.py
"""

import torch

from qwen_gdn.kernels import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
KEY_HEADS, VALUE_HEADS, HEAD_SIZE = 2, 4, 128


def random_inputs(batch: int, length: int) -> dict[str, torch.Tensor]:
    return {
        "q": torch.randn(batch, length, KEY_HEADS, HEAD_SIZE, device=device, dtype=dtype),
        "k": torch.randn(batch, length, KEY_HEADS, HEAD_SIZE, device=device, dtype=dtype),
        "v": torch.randn(batch, length, VALUE_HEADS, HEAD_SIZE, device=device, dtype=dtype),
        "g": -0.1 * torch.rand(batch, length, VALUE_HEADS, device=device),  # the logarithm of the decay
        "beta": torch.rand(batch, length, VALUE_HEADS, device=device),
    }


# Two sequences, of 30 and 170 tokens, are packed into one row.
packed = {name: tensor.requires_grad_() for name, tensor in random_inputs(1, 200).items()}
output, states = chunk_gated_delta_rule(
    **packed, cu_seqlens=torch.tensor([0, 30, 200]), use_qk_l2norm_in_kernel=True, output_final_state=True
)
output.float().square().sum().backward()
print("output", tuple(output.shape), "states", tuple(states.shape), "gradient of v", tuple(packed["v"].grad.shape))

# Each sequence continues with one more token.
step = random_inputs(2, 1)
with torch.no_grad():
    next_output, states = fused_recurrent_gated_delta_rule(
        **step, initial_state=states, use_qk_l2norm_in_kernel=True, output_final_state=True
    )
print("next output", tuple(next_output.shape))
