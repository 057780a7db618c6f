# A small chat model that answers in about a second on two CPU cores.
model_repo: HuggingFaceTB/SmolLM2-135M-Instruct
profile: w8a16

# ChatML, as the model was trained. Double quotes make \n a newline.
formatter:
  memory_template: "<|im_start|>system\nYou are {bot_name}. {memory}<|im_end|>\n"
  prompt_template: "<|im_start|>user\n{prompt}<|im_end|>\n"
  bot_template: "<|im_start|>assistant\n{bot_name}: {message}<|im_end|>\n"
  user_template: "<|im_start|>user\n{user_name}: {message}<|im_end|>\n"
  response_template: "<|im_start|>assistant\n{bot_name}:"
  truncate_by_message: true

generation_params:
  temperature: 0.8
  top_k: 40
  stopping_words: ["\n", "<|im_end|>"]
  max_input_tokens: 512
  max_output_tokens: 48
  best_of: 4
