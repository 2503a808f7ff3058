"""Notes which of our kernel ops, and which of torch's attention ops, a piece of work calls."""

from torch.utils._python_dispatch import TorchDispatchMode


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ours, self.attention = set(), set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if function.namespace == "qwen_gdn" and args[0] != "reference":
            self.ours.add((args[0], name))
        elif "attention" in name or "attn" in name:
            self.attention.add((name, args[0].dtype))
        return function(*args, **kwargs or {})
