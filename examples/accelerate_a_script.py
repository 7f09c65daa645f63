"""A plain transformers script that searches for latent tokens and then answers, sped up by one line.

python examples/accelerate_a_script.py [MODEL]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from latentfuse import accelerate

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name).to("cuda" if torch.cuda.is_available() else "cpu")
model = accelerate(model)  # the one line

torch.manual_seed(0)
messages = [{"role": "user", "content": "A box holds 12 eggs. How many eggs are in 7 boxes? . . . ."}]
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(model.device)
x = model.get_input_embeddings()(prompt.input_ids).detach()
span = slice(-9, -5)  # the dots, before the template's end of the turn

kept, best = x[0, span].clone(), -torch.inf
for step in range(10):
    x[0, span] = kept + 0.05 * torch.randn_like(kept)
    logits = model(inputs_embeds=x, attention_mask=prompt.attention_mask, return_dict=True)["logits"]
    reward = -logits[0, span].float().log_softmax(-1).topk(10).values.mean().item()
    if reward > best:
        kept, best = x[0, span].clone(), reward
    print(f"step {step}: confidence {reward:.2f}")

x[0, span] = kept
answer = model.generate(inputs_embeds=x, attention_mask=prompt.attention_mask, max_new_tokens=64, do_sample=False)
print(tokenizer.decode(answer[0], skip_special_tokens=True))
print(model.acceleration)
