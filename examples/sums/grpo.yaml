# From the repository's root: strop train examples/sums/grpo.yaml
stage: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/sums/train.jsonl
val_dataset: examples/sums/held_out.jsonl
reward_funcs: accuracy
batch_size: 8
num_generations: 8
max_completion_length: 16
learning_rate: 3e-4
max_steps: 24
eval_steps: 8
