#!/usr/bin/env bash
# How exactgrad 0.1.0 (commit 47643bb) wrote the files here from text.txt, labelled.jsonl and *.py.
# They stand for files that users keep, so they are never written again. A later release gets a
# folder of its own. It ran with that commit, its extras `models` and `torch`, and pytest on the PATH.
set -eux

python models.py

small="--width 4 --layers 1 --heads 2 --kv-heads 1 --hidden 3 --context 4 --batch 1 --sample 0"
exactgrad train text.txt $small --steps 4 --golden train.json --checkpoint-every 2 --out llama
exactgrad train text.txt $small --steps 2 --golden ssm.json --mixer ssm --out ssm.safetensors
exactgrad train text.txt $small --steps 2 --golden micro-batches.json --micro-batches 3
exactgrad train text.txt $small --steps 2 --golden pairwise.json --order pairwise
# Past 1,000 steps only every tenth has an entry, so step 995 lies between two.
exactgrad train text.txt $small --steps 1005 --golden long.json --checkpoint-every 995
exactgrad train text.txt --from gpt2 --steps 2 --batch 1 --context 4 --sample 0 \
    --golden finetune.json --checkpoint-every 1 --out tuned

exactgrad score gpt2 --text "the hen and the other hen" --grads --golden score.json
exactgrad score llama --file labelled.jsonl --golden score-labels.json
# Past 4,096 tokens a golden holds their digest instead of the ids.
python -c 'print({"ids": [1] * 4099 + [2], "labels": [-100] * 4099 + [2]})' | tr "'" '"' > long.jsonl
exactgrad score llama --file long.jsonl --golden score-long.json
exactgrad generate gpt2 "the" -n 4 --top-p 0.9 --seed 1 --golden generate.json
exactgrad generate ssm.safetensors --ids 1,2,3 -n 3 --golden greedy.json

exactgrad record fit.py --data text.txt --golden script.json -- 3
exactgrad record fit.py --data text.txt --golden long-script.json -- 1005
exactgrad record --torch fit_torch.py --golden torch-script.json
pytest -q -p no:cacheprovider pinned.py --regen-goldens

exactgrad verify ssm.json --data text.txt --dump dump.safetensors --dump-step 2

exactgrad prove neg maximum --backend numpy --out certificate.json
timeout --signal INT 8 exactgrad prove neg --exhaustive --backend numpy --out unfinished.json ||
    test -s unfinished.json

python models.py llama ssm.safetensors gpt2 gpt2.safetensors tuned > logits.txt
(cd "$(python -c 'import exactgrad_golden as g; print(g.__path__[0])')" &&
    sha256sum *.json *.txt */*.json) > bundled.sha256
