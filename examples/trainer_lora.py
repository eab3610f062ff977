"""LoRA on a base model that stays on the disk. One call makes Overspill answer for DeepSpeed.

python trainer_lora.py --deepspeed zero3_nvme.json --output_dir adapter --max_steps 20
"""

from pydoc_data.topics import topics
from typing import Any

import overspill
import peft
import transformers

MODEL = "openai-community/gpt2"

overspill.enable()
parser = transformers.HfArgumentParser(transformers.TrainingArguments)  # type: ignore[arg-type]
(arguments,) = parser.parse_args_into_dataclasses()
base = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))

tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
tokens = tokenizer("\n".join(topics.values()), return_tensors="pt", verbose=False).input_ids[0]
rows: Any = [{"input_ids": row, "labels": row} for row in tokens.split(64)[:-1]]

trainer = transformers.Trainer(model, arguments, train_dataset=rows)
trainer.train()
trainer.save_model()
