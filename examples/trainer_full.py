"""Full fine-tuning with Hugging Face's Trainer. Nothing here knows of Overspill.

python -m overspill trainer_full.py --deepspeed zero3_nvme.json --output_dir tuned --max_steps 20
"""

from pydoc_data.topics import topics
from typing import Any

import transformers

MODEL = "openai-community/gpt2"

# Parse these first: the config tells from_pretrained to stream the weights to the disk.
parser = transformers.HfArgumentParser(transformers.TrainingArguments)  # type: ignore[arg-type]
(arguments,) = parser.parse_args_into_dataclasses()
model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)

tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
tokens = tokenizer("\n".join(topics.values()), return_tensors="pt", verbose=False).input_ids[0]
rows: Any = [{"input_ids": row, "labels": row} for row in tokens.split(64)[:-1]]

trainer = transformers.Trainer(model, arguments, train_dataset=rows)
trainer.train()
trainer.save_model()
