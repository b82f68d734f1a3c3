"""The ids and answers of conversations, beside transformers' apply_chat_template."""

import datetime
import json
import random
from pathlib import Path
from unittest import mock

import jinja2
import numpy as np
from fixtures import (
    CHATML,
    Case,
    assistant,
    edit_json,
    load,
    make_tokenizer,
    read_json,
    user,
    write_lines,
)

from lockstep import Error
from lockstep.chat import ChatEncoder
from lockstep.conversation import parse_conversation

PROMPT = "{% if add_generation_prompt %}[assistant]{% endif %}"
WITH_TOOLS = (
    "{% if tools %}[tools]{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]"
    "{{ m.content or '' }}{% for c in m.tool_calls or [] %}{{ c.function.name }}"
    "{{ c.function.arguments | tojson }}{% endfor %}</s>{% endfor %}" + PROMPT
)
TAGGED = (
    "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}</s>{% endgeneration %}{% else %}{{ m.content }}{% endif %}|{% endfor %}"
) + PROMPT
STRIPS_REASONING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if not loop.last or m.role != 'assistant' %}"
    "{{ m.content.split('</t>')[-1] }}{% else %}{{ '<t></t>' if '<t>' not in m.content }}"
    "{{ m.content }}{% endif %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{{ '<t></t>' if brief }}{% endif %}"
)
MOVES_THINGS = (
    "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
    "{% for m in messages %}{% if m.role == 'user' %}{{ tools | tojson if tools and m == last }}"
    "<|start|>{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
    "{{ m.content }}<|end|>{% elif m.role == 'assistant' %}{{ m.content }}</s>{% endif %}"
    "{% endfor %}"
)
NUMBERS_TURNS = CHATML.replace("{{ m.role }}", "{{ m.role }}{{ loop.index if m.role == 'user' }}")
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "<high> & 'low'"}}]
ARGUMENTS = {"to": "Zürich", "a": "x<y"}
TURNS = [user("a"), assistant("b"), user("c"), assistant("d")]


def call(arguments=ARGUMENTS):
    return [{"id": "1", "type": "function", "function": {"name": "tide", "arguments": arguments}}]


class Chat(Case):
    def encode(self, template, record):
        """Gives the conversation's ids but for the last, and the text that is learned."""
        if template is not NotImplemented:
            make_tokenizer(template=template).save_pretrained("model")
        write_lines("chat.jsonl", record)
        self.said = self.tokens("chat", "model", "chat.jsonl", "-o", "out")
        inputs, targets = np.load("out-inputs.npy")[0], np.load("out-targets.npy")[0]
        learned = targets[:-1] >= 0
        self.assertEqual(targets[:-1][learned].tolist(), inputs[1:][learned].tolist())
        return inputs.tolist(), load("model").decode(targets[targets >= 0])

    def check(self, template, record, learned, messages=None, **options):
        ids, text = self.encode(template, record)
        expected = load("model").apply_chat_template(
            messages or record["messages"], return_dict=False, **options
        )
        self.assertEqual(ids, expected[:-1])
        self.assertEqual(text, learned)

    def refusal(self, template, record):
        make_tokenizer(template=template).save_pretrained("model")
        write_lines("chat.jsonl", {"messages": TURNS}, record)
        message = self.tokens("chat", "model", "chat.jsonl", "-o", "out", status=2)
        self.assertIn("chat.jsonl:2: ", message)
        return message

    def test_tools_and_tool_calls_give_the_ids_of_transformers(self):
        result = {"role": "tool", "name": "tide", "tool_call_id": "1", "content": "6"}
        for content in ("", None):
            messages = [user("go"), assistant(content, tool_calls=call()), result, assistant("Six")]
            learned = 'tide{"to": "Zürich", "a": "x<y"}</s>Six</s>'
            self.check(WITH_TOOLS, {"tools": TOOLS, "messages": messages}, learned, tools=TOOLS)
        nameless = WITH_TOOLS.replace("{{ c.function.name }}", "")
        self.check(nameless, {"messages": messages}, learned.removeprefix("tide"))

    def test_openai_forms_never_show_as_python_or_as_quoted_json(self):
        parts = [{"type": "text", "text": "g"}, {"type": "text", "text": "o"}]
        written = [user(parts, name=None), assistant(None, tool_calls=call(json.dumps(ARGUMENTS)))]
        self.check(
            WITH_TOOLS.replace(" or ''", ""),
            {"tools": json.dumps(TOOLS), "messages": written},
            'tide{"to": "Zürich", "a": "x<y"}</s>',
            messages=[user("go"), assistant("", tool_calls=call())],
            tools=TOOLS,
        )

    def test_a_template_that_takes_parts_gets_them(self):
        template = CHATML.replace(
            "{{ m.content }}", "{% for p in m.content %}({{ p.text }}){% endfor %}"
        )
        parts = [{"type": "text", "text": "x"}, {"type": "text", "text": "y"}]
        self.check(template, {"messages": [user(parts), assistant(parts)]}, "(x)(y)<|end|>\n")

    def test_the_plain_template_teaches_a_tool_call(self):
        record = {"tools": TOOLS, "messages": [user("go"), assistant(None, tool_calls=call())]}
        ids, learned = self.encode(None, record)
        self.assertIn('"arguments": {"to": "Zürich", "a": "x<y"}', learned)
        self.assertIn("<high> & 'low'", load("model").decode(ids))
        ids, learned = self.encode(None, {"prompt": "a", "completion": "b"})
        self.assertEqual(load("model").decode(ids), "user:\na\nassistant:\nb")
        self.assertEqual(learned, "b</s>")

    def test_nothing_in_the_models_folder_runs_as_code(self):
        make_tokenizer(template="{{ ''.__class__ }}" + CHATML).save_pretrained("model")
        Path("model/own.py").write_text("open('ran', 'w').close()\n")
        edit_json("model/tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.Own"]})
        # The sandbox has a getattr of its own.
        with mock.patch.object(jinja2.Environment, "getattr") as outside_sandbox:
            self.encode(NotImplemented, {"messages": TURNS, "id": 1})
        outside_sandbox.assert_not_called()
        self.assertFalse(Path("ran").exists())

    def test_a_role_may_have_capitals(self):
        messages = [message | {"role": message["role"].title()} for message in TURNS]
        self.check(CHATML, {"messages": messages}, "b<|end|>\nd<|end|>\n", TURNS)

    def test_a_damaged_line_gives_a_message_or_ids(self):
        encoder = ChatEncoder(make_tokenizer(template=WITH_TOOLS))
        draw = random.Random(1)
        values = [None, 0, 1.5, True, "", "x", "[", "{}", [], [1], [{}], {}, {"a": []}]
        parts = [{"type": "text", "text": "a"}]
        messages = [user(parts), assistant("b", tool_calls=call(), weight=1)]
        whole = json.dumps([{"tools": TOOLS, "chat_template_kwargs": {}, "messages": messages}])
        refused = 0
        for _ in range(1500):
            owner = record = json.loads(whole)
            key = 0
            while isinstance(owner[key], (dict, list)) and owner[key] and draw.random() < 0.9:
                owner = owner[key]
                key = draw.choice(list(owner) if isinstance(owner, dict) else range(len(owner)))
            owner[key] = draw.choice(values)
            try:
                (sample,) = encoder.encode_all([encoder.render(parse_conversation(record[0]))])
            except Error:
                refused += 1
            else:
                self.assertTrue(sample.answers or key == "weight", record)
        self.assertTrue(300 < refused < 1400, refused)

    def test_generation_tags_decide_the_mask(self):
        self.check(TAGGED, {"messages": TURNS}, "b</s>d</s>")

    def test_an_answer_of_weight_zero_or_in_the_prompt_is_not_learned(self):
        weighted = [user("a"), assistant("b", weight=0), user("c"), assistant("d", weight=1)]
        for template, learned in ((CHATML, "d<|end|>\n"), (TAGGED, "d</s>")):
            self.check(template, {"messages": weighted}, learned)
            self.check(template, {"prompt": TURNS[:3], "completion": TURNS[3:]}, learned, TURNS)

    def test_templates_may_write_the_last_turn_in_a_way_of_its_own(self):
        ends_once = (
            "{% for m in messages %}[{{ m.role }}]{{ m.content }}|{% endfor %}"
            "{% if add_generation_prompt %}[assistant]{% else %}</s>{% endif %}"
        )
        self.check(ends_once, {"messages": TURNS}, "b|d|</s>")
        thinks = CHATML.replace(
            "{{ m.content }}",
            "{% if loop.last and m.role == 'assistant' %}({{ m.reasoning_content }}){% endif %}"
            "{{ m.content }}",
        )
        messages = [*TURNS[:3], assistant("d", reasoning_content="hm")]
        self.check(thinks, {"messages": messages}, "b<|end|>\n(hm)d<|end|>\n")
        self.assertNotIn("reasoning", self.said)
        messages[1] = assistant("b", reasoning_content="lost")
        self.check(thinks, {"messages": messages}, "b<|end|>\n(hm)d<|end|>\n")
        self.assertIn("leaves out some reasoning in 1 conversation,", self.said)
        message = self.refusal(CHATML, {"messages": messages})
        self.assertIn("leaves out the 'reasoning_content' of message 4", message)

    def test_reasoning_in_the_content_is_kept_for_the_last_answer(self):
        messages = [user("a"), assistant("<t>x</t>b"), user("c"), assistant("<t>y</t>d")]
        self.check(STRIPS_REASONING, {"messages": messages}, "b<|end|>\n<t>y</t>d<|end|>\n")
        self.assertIn("leaves out some reasoning", self.said)

    def test_a_prompt_may_open_the_answer_in_a_way_that_earlier_answers_lack(self):
        messages = [user("a"), assistant("<table>"), user("c"), assistant("d")]
        record = {"messages": messages, "chat_template_kwargs": {"brief": True}}
        self.check(STRIPS_REASONING, record, "<table><|end|>\nd<|end|>\n", brief=True)

    def test_a_system_message_and_tools_may_move_to_the_last_question(self):
        record = {"tools": TOOLS, "messages": TURNS}
        self.check(MOVES_THINGS, record, "b</s>d</s>", tools=TOOLS)
        # transformers would lose the system message, which the model is prompted with.
        ids, learned = self.encode(MOVES_THINGS, {"system": "Be brief. ", "messages": TURNS})
        self.assertEqual(
            load("model").decode(ids), "<|start|>a<|end|>b</s><|start|>Be brief. c<|end|>d"
        )
        self.assertEqual(learned, "b</s>d</s>")
        # Without a special token after the question, its end is unknown.
        unmarked = MOVES_THINGS.replace("<|end|>", "=")
        message = self.refusal(unmarked, {"system": "Be brief. ", "messages": TURNS})
        self.assertIn("rewrites the text around message 5", message)

    def test_turns_after_the_last_answer_take_nothing_from_it(self):
        for later in (TURNS[2:3], [user("c"), assistant("d", weight=0)]):
            ids, _ = self.encode(MOVES_THINGS, {"system": "Brief. ", "messages": TURNS[:2] + later})
            self.assertEqual(load("model").decode(ids), "<|start|>Brief. a<|end|>b")
            record = {"tools": TOOLS, "messages": TURNS[:2] + later}
            self.check(MOVES_THINGS, record, "b</s>", TURNS[:2], tools=TOOLS)
            thought = [user("a"), assistant("<t>x</t>b")]
            record = {"messages": thought + later}
            self.check(STRIPS_REASONING, record, "<t>x</t>b<|end|>\n", thought)

    def test_a_blank_answer_is_none(self):
        for blank in ("", " \n", [{"type": "text", "text": ""}]):
            record = {"messages": [user("a"), assistant(blank, reasoning_content="")]}
            self.assertEqual(parse_conversation(record).answers, [])
        record = {"messages": [user("a"), assistant("", reasoning_content="hm")]}
        self.assertEqual(parse_conversation(record).answers, [1])
        record = {"messages": [user("a"), assistant(""), *TURNS[2:]]}
        self.check(TAGGED, record, "d</s>")
        self.check(TAGGED.replace("</s>", ""), record, "d")

    def test_empty_tool_calls_are_none(self):
        strict = CHATML.replace(
            "{{ m.content }}", "{{ raise_exception('no') if 'tool_calls' in m else m.content }}"
        )
        messages = [message | {"tool_calls": []} for message in TURNS]
        self.check(strict, {"messages": messages}, "b<|end|>\nd<|end|>\n", TURNS)

    def test_other_names_for_text_are_used_and_other_keys_are_listed(self):
        messages = [{"role": "system", "content": "s"}, user("a\n\nx"), assistant("b")]
        for record in (
            {"system_prompt": "s", "instruction": "a", "context": "x", "response": "b"},
            {"system_message": "s", "instruction": "a", "context": "x", "output": "b"},
            {"messages": messages, "prompt": "a", "output": "b", "input": "", "id": 1},
        ):
            self.check(CHATML, record, "b<|end|>\n", messages)
            self.assertEqual("ignored" in self.said, "id" in record)
        self.assertIn("ignored: 'prompt', 'output', 'input', 'id'\n", self.said)
        self.encode(CHATML, {"messages": TURNS} | {f"k{i}": 1 for i in range(99)})
        self.assertIn("'k11' and others\n", self.said)

    def test_a_templates_own_variables_are_not_its_arguments(self):
        template = CHATML.replace(
            "{{ m.content }}",
            "{% if m.content %}{% set content = m.content %}{% else %}{% set content = '' %}"
            "{% endif %}{% if m.why %}{% set reasoning_content = m.why %}{% endif %}"
            "{{ content }}{{ reasoning_content if m.why }}",
        ) + ("{{ system_message if messages[-1].role == 'user' and not add_generation_prompt }}")
        template = "{{ day or 'Monday' }}" + template
        self.check(template, {"messages": TURNS[:2], "content": "x"}, "b<|end|>\n")
        record = {"messages": TURNS[:2], "chat_template_kwargs": {"day": "Monday"}}
        self.check(template, record, "b<|end|>\n")
        for key, advice in (
            ("reasoning_content", "in the assistant's message"),
            ("system_message", "the line's 'system'"),
            ("content", "remove it"),
        ):
            record = {"messages": TURNS, "chat_template_kwargs": {key: "x"}}
            self.assertRegex(self.refusal(template, record), f"leaves out the '{key}'.*{advice}")
        record = {"prompt": "a", "completion": "b", "reasoning_content": "x"}
        self.assertIn("in the assistant's message", self.refusal(template, record))
        # This one changes only the prompt, and so where the answer begins.
        self.assertIn("move it", self.refusal(STRIPS_REASONING, {"messages": TURNS, "brief": True}))

    def test_an_answer_never_runs_on_into_later_turns(self):
        ends_otherwise = CHATML.replace(
            "<|end|>\n", "{{ '</s>' if loop.last and not add_generation_prompt else '<|end|>' }}."
        )
        make_tokenizer(template=ends_otherwise).save_pretrained("model")
        write_lines("chat.jsonl", {"messages": TURNS})
        message = self.tokens("chat", "model", "chat.jsonl", "-o", "out", status=2)
        self.assertIn("rewrites the text around message 2", message)

    def test_a_long_conversation_takes_linear_work(self):
        for template, first in (
            (CHATML, 0),
            (CHATML, 200),
            (STRIPS_REASONING, 0),
            (NUMBERS_TURNS, 0),
        ):
            draw = random.Random(2)
            weights = [draw.random() < 0.8 for _ in range(400 if template != NUMBERS_TURNS else 40)]
            weights[:first] = [False] * first
            messages = []
            for i, weight in enumerate(weights):
                messages += [user(f"q{i}"), assistant(f"a{i}", weight=int(weight))]
            encoder = ChatEncoder(make_tokenizer(template=template))
            with mock.patch.object(encoder, "_fill", wraps=encoder._fill) as fill:
                rendering = encoder.render(parse_conversation({"messages": messages}))
            found = [
                rendering.text[slice(*span)].removeprefix("<t></t>") for span in rendering.answers
            ]
            self.assertEqual(found, [f"a{i}<|end|>\n" for i, w in enumerate(weights) if w])
            rendered = sum(len(call.kwargs["conversations"][0]) for call in fill.call_args_list)
            self.assertLess(rendered, 80 * 800)

    def test_the_ids_are_the_same_on_any_day_but_a_prompt_has_todays_date(self):
        dated = "{{ strftime_now('%d %b %Y') }}" + CHATML
        ids, _ = self.encode(dated, {"messages": TURNS})
        self.assertTrue(load("model").decode(ids).startswith("26 Jul 2024<|start|>"))
        years = {datetime.date.today().year}
        prompt = load("model").decode(ChatEncoder(load("model")).encode_prompt(TURNS[:1]))
        self.assertIn(int(prompt[7:11]), years | {datetime.date.today().year})

    def test_sharegpt_and_alpaca_are_the_same_conversations(self):
        system = {"role": "system", "content": "s"}
        said = [("system", "s"), ("human", "a"), ("gpt", "b"), ("human", "c\n\nx"), ("gpt", "d")]
        turns = [{"from": role, "value": text, "weight": None} for role, text in said]
        messages = [system, *TURNS[:2], user("c\n\nx"), TURNS[3]]
        alpaca = {"instruction": "c", "input": "x", "output": "d", "text": "all of it"}
        for record in (
            {"id": 1, "conversations": turns},
            {"conversations": turns[1:], "system": "s", "tools": ""},
            {"conversation": messages},
            alpaca | {"system": "s", "history": [["a", "b"]]},
        ):
            self.check(CHATML, record, "b<|end|>\nd<|end|>\n", messages)
        self.check(CHATML, alpaca | {"input": ""}, "d<|end|>\n", TURNS[2:])

    def test_sharegpt_calls_tools(self):
        function = {"name": "tide", "arguments": ARGUMENTS}
        said = [("human", "go"), ("function_call", json.dumps(function))]
        said += [("observation", "6"), ("gpt", "Six")]
        turns = [{"from": role, "value": text} for role, text in said]
        result = {"role": "tool", "content": "6"}
        self.check(
            WITH_TOOLS,
            {"conversations": turns, "tools": json.dumps(TOOLS)},
            'tide{"to": "Zürich", "a": "x<y"}</s>Six</s>',
            [user("go"), assistant("", tool_calls=call()), result, assistant("Six")],
            tools=TOOLS,
        )

    def test_a_greeting_that_opens_a_conversation_is_not_learned(self):
        for template, learned in ((CHATML, "d<|end|>\n"), (TAGGED, "d</s>")):
            self.check(template, {"messages": TURNS[1:]}, learned)

    def test_names_and_template_arguments_reach_a_template_that_takes_them(self):
        template = "{{ mood }}" + CHATML.replace("{{ m.content }}", "{{ m.name }}{{ m.content }}")
        record = {"id": 7, "messages": [user("a", name="Ann", sent="noon"), assistant("b")]}
        self.assertIn("move it into", self.refusal(template, record | {"mood": "calm"}))
        record["chat_template_kwargs"] = {"mood": "calm"}
        self.check(template, record, "b<|end|>\n", mood="calm")

    def test_a_field_that_would_be_lost_is_refused(self):
        image = [{"type": "image_url", "image_url": {"url": "cat.png"}}]
        for record, part in (
            ({"tools": TOOLS}, "leaves out 'tools'"),
            ({"documents": [{"title": "t", "text": "x"}]}, "leaves out 'documents'"),
            ({"chat_template_kwargs": {"enable_thinking": False}}, "takes no 'enable_thinking'"),
            ({"chat_template_kwargs": {"tokenize": False}}, "takes no 'tokenize'"),
            ({"history": [["a", "b"]]}, "'history' goes with"),
            ({"messages": []}, "must be a list of messages"),
            ({"messages": None, "question": "a"}, "no conversation, as it has 'question'"),
            ({"messages": None, "instruction": "a", "output": 4}, "'output' must be text"),
            ({"functions": TOOLS}, "write them as 'tools'"),
            ({"completion": "e"}, "keep one"),
            ({"system": "s", "system_prompt": "t"}, "'system_prompt' and another system message"),
            ({"output": "a"}, "'output' is in none of its messages"),
            ({"response": "x"}, "put it in the assistant's turn"),
            ({"context": ["a", "x"]}, "put it in the user's turn"),
            ({"messages": None, "prompt": "a", "completion": "b", "input": "x"}, "'input' is in"),
            ({"messages": [user("a", name="Ann"), assistant("b")]}, "'name' of message 1"),
            ({"messages": [user("a"), assistant("", tool_calls=call())]}, "'tool_calls' of"),
            ({"messages": [user("a"), assistant("", function_call={"name": "f"})]}, "'function_"),
            ({"messages": [user("a"), assistant("b", weight=0.5)]}, "must be 0 or 1"),
            ({"messages": [user("a", weight=1), assistant("b")]}, "only an assistant's"),
            ({"messages": [user("a"), assistant("b", train=False)]}, '"weight": 0'),
            ({"messages": [user(image), assistant("b")]}, "each part of 'content'"),
            ({"messages": [user("a"), assistant(None)]}, "needs text"),
            ({"messages": [user("a\ud83d"), assistant("b")]}, "not valid Unicode"),
            ({"messages": [user("a"), {"role": "asistant", "content": "b"}]}, "role 'asistant'"),
        ):
            with self.subTest(part):
                self.assertIn(part, self.refusal(CHATML, {"messages": TURNS} | record))
        no_system = CHATML.replace("in messages", "in messages if m.role != 'system'")
        record = {"messages": [{"role": "system", "content": "Be brief"}, *TURNS]}
        self.assertIn("'content' of message 1", self.refusal(no_system, record))

    def test_an_old_llama_tokenizer_ends_an_answer_with_its_end_token(self):
        Path("model").mkdir()
        specials = ["<unk>", "<s>", "</s>"]
        flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": True}
        added = [{"id": i, "content": t, "special": True} | flags for i, t in enumerate(specials)]
        vocabulary = [*specials, "▁", *map(chr, range(33, 127))]
        space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        steps = [{"type": "Prepend", "prepend": "▁"}, space]
        model = {"type": "BPE", "vocab": {t: i for i, t in enumerate(vocabulary)}, "merges": []}
        normalizer = {"type": "Sequence", "normalizers": steps}
        write_lines(
            "model/tokenizer.json",
            {"version": "1.0", "added_tokens": added, "normalizer": normalizer, "model": model},
        )
        end = {"__type": "AddedToken", "content": "</s>"} | flags
        settings = {"tokenizer_class": "LlamaTokenizer", "eos_token": end}
        write_lines("model/tokenizer_config.json", settings | {"chat_template": WITH_TOOLS})
        self.check(NotImplemented, {"messages": TURNS[:2]}, "b</s>")
        self.assertEqual(np.load("out-targets.npy")[0, -1], 2)

        # Under this class transformers itself splits the token. The advice mends that.
        edit_json("model/tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
        message = self.tokens("chat", "model", "chat.jsonl", "-o", "out", status=2)
        self.assertIn('splits its special token </s> into pieces; set "normalized": false', message)
        for path in Path("model").iterdir():
            path.write_text(path.read_text().replace('"normalized": true', '"normalized": false'))
        self.encode(NotImplemented, {"messages": TURNS[:2]})
        self.assertEqual(np.load("out-targets.npy")[0, -1], 2)

    def test_long_rows_are_cut_and_counted(self):
        make_tokenizer(template=CHATML).save_pretrained("model")
        write_lines(
            "chat.jsonl",
            {"prompt": "a", "completion": "b"},
            {"prompt": "a", "completion": "#" * 99},
            {"prompt": "#" * 99, "completion": "b"},
            {"messages": [user("a"), assistant("b", weight=0)]},
            {"messages": [user("a")]},
        )
        message = self.tokens("chat", "model", "chat.jsonl", "-o", "out", "--length", "40")
        self.assertIn("cut 1 short, and left out 1 whose", message)
        self.assertIn("left out 2 with no answer", message)
        self.assertEqual(np.load("out-inputs.npy").shape, (2, 40))

    def test_the_tokenizer_is_saved_with_the_token_that_ends_an_answer(self):
        self.encode(CHATML, {"messages": TURNS})
        ends = load("model").convert_tokens_to_ids(["</s>", "<|end|>"])
        self.assertEqual(read_json("out-tokenizer/generation_config.json")["eos_token_id"], ends)
        Path("model").rename("mine-tokenizer")
        message = self.tokens("chat", "mine-tokenizer", "chat.jsonl", "-o", "mine", status=2)
        self.assertIn("is in the way", message)
