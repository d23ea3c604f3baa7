"""Continue a prompt with an exported model. This needs only transformers, and peft for an adapter."""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=40, help="the most to add")
    parser.add_argument("--adapter", help="a folder that `stoke export --adapter` wrote")
    args = parser.parse_args()
    if not args.prompt:
        parser.error("the prompt is empty")

    tokenizer, model = AutoTokenizer.from_pretrained(args.model), AutoModelForCausalLM.from_pretrained(args.model)
    if args.adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, args.adapter)
    prompt = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False)
    (ids,) = model.generate(**prompt, max_new_tokens=args.tokens, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    print(tokenizer.decode(ids, skip_special_tokens=True))
