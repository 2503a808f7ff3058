"""What the benchmarks and checks share. It uses only the public names of `qwen_gdn`."""
