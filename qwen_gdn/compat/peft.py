"""What we rely on inside PEFT."""

LORA_MODULE = "peft.tuners.lora.layer"
