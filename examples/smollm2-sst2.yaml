# Best of 8 with a reward model. The reward here is a sentiment classifier, so the most cheerful reply wins.
model_repo: HuggingFaceTB/SmolLM2-135M-Instruct
reward_repo: distilbert/distilbert-base-uncased-finetuned-sst-2-english

formatter:
  memory_template: "<|im_start|>system\nYou are {bot_name}. {memory}<|im_end|>\n"
  prompt_template: "<|im_start|>user\n{prompt}<|im_end|>\n"
  bot_template: "<|im_start|>assistant\n{bot_name}: {message}<|im_end|>\n"
  user_template: "<|im_start|>user\n{user_name}: {message}<|im_end|>\n"
  response_template: "<|im_start|>assistant\n{bot_name}:"
  truncate_by_message: true

# The classifier knows plain sentences, so it gets the messages without markup, followed by the candidate.
reward_formatter:
  memory_template: ""
  prompt_template: ""
  bot_template: "{message}\n"
  user_template: "{message}\n"
  response_template: ""

generation_params:
  temperature: 0.9
  top_k: 40
  stopping_words: ["\n", "<|im_end|>"]
  max_input_tokens: 512
  max_output_tokens: 40
  best_of: 8
  reward_max_token_input: 64
