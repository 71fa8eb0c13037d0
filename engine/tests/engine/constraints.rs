//! Constrained output. The built-in model knows only fables, so nothing but the constraint makes
//! it write JSON.

use std::ops::ControlFlow;

use serde_json::{Value, json};
use tokscope_engine::{
    ConstraintCompiler, Draft, Error, Event, Finish, GenerateOptions, Generation, Grammar, Session,
    Tokenizer,
};

use crate::{fixture, open, session};

fn compiler() -> ConstraintCompiler {
    ConstraintCompiler::new(&Tokenizer::open(fixture("builtin")).unwrap()).unwrap()
}

/// Hot enough to try every way out.
fn options(grammar: &Grammar, seed: u64) -> GenerateOptions {
    let mut options = GenerateOptions::default();
    options.constraint = Some(compiler().compile(grammar).unwrap());
    options.sampling.temperature = 20.0;
    options.sampling.top_k = [0, 40][seed as usize % 2];
    options.sampling.top_p = 1.0;
    options.sampling.seed = seed;
    options.max_tokens = 400;
    options
}

fn generate(session: &mut Session, options: &GenerateOptions) -> Generation {
    session.generate("Once upon", options, |_| ControlFlow::Continue(())).unwrap()
}

/// Each has ended by itself.
fn texts(grammar: &Grammar, count: u64) -> Vec<String> {
    let mut session = session(&open("builtin/model.gguf"), false, |_| ());
    let mut options = options(grammar, 0);
    let text = |seed| {
        options.sampling.seed = seed;
        let generation = generate(&mut session, &options);
        assert_eq!(generation.finish, Finish::EndToken, "{}", generation.text);
        generation.text
    };
    (0..count).map(text).collect()
}

fn values(schema: Value, count: u64) -> Vec<Value> {
    let texts = texts(&Grammar::JsonSchema(schema), count);
    texts.iter().map(|text| serde_json::from_str(text).expect(text)).collect()
}

fn record() -> Value {
    let properties = json!({
        "name": {"type": "string", "maxLength": 6},
        "favourite_numbers": {"type": "array", "items": {"$ref": "#/$defs/small"}, "minItems": 1, "maxItems": 3},
    });
    let small = json!({"type": "integer", "minimum": -5, "exclusiveMaximum": 12});
    json!({"properties": properties, "type": "object", "required": ["name", "favourite_numbers"], "$defs": {"small": small}})
}

#[test]
fn every_kind_of_grammar_is_met() {
    for value in values(record(), 20) {
        assert_eq!(value.as_object().unwrap().len(), 2);
        assert!(value["name"].as_str().unwrap().chars().count() <= 6);
        let numbers = value["favourite_numbers"].as_array().unwrap();
        assert!((1..=3).contains(&numbers.len()));
        assert!(numbers.iter().all(|it| (-5..12).contains(&it.as_i64().unwrap())));
    }
    for text in texts(&Grammar::Regex("東[0-9]{2}/(é|🦊)+x".into()), 10) {
        let rest = text.strip_prefix('東').unwrap().strip_suffix('x').unwrap();
        let (number, tail) = rest.split_once('/').unwrap();
        assert!(number.parse::<u8>().is_ok() && number.len() == 2);
        assert!(!tail.is_empty() && tail.chars().all(|it| "é🦊".contains(it)));
    }
    let choices = ["a.b", "a", "<|end|>"].map(String::from);
    let chosen = texts(&Grammar::Choice(choices.to_vec()), 40);
    assert!(
        chosen.iter().all(|it| choices.contains(it))
            && choices.iter().all(|it| chosen.contains(it))
    );
    for text in texts(&Grammar::Lark("start: \"(\" start \")\" | %json {\"const\": 7}".into()), 10)
    {
        let depth = text.len() / 2;
        assert_eq!(text, format!("{}7{}", "(".repeat(depth), ")".repeat(depth)));
    }
}

#[test]
fn what_a_grammar_alone_would_let_through_is_kept_out() {
    for (low, high) in [(-10.5, -10.0), (-0.25, 0.0), (0.0, 0.05), (1.0, 1.5), (0.0, 1e-12)] {
        let schema = json!({"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high});
        for number in values(schema, 10).iter().map(|it| it.as_f64().unwrap()) {
            assert!(low < number && number < high, "{number}");
        }
    }
    let schema = json!({"type": "number", "multipleOf": 0.1, "minimum": 0.25, "maximum": 0.35});
    assert_eq!(values(schema, 2), [0.3; 2]);
    for number in values(json!({"type": "integer", "multipleOf": 7}), 20) {
        assert!(number.as_i64().is_some_and(|it| it % 7 == 0 && it.abs() < 1 << 53), "{number}");
    }
    let schema = json!({"type": "string", "format": "date", "pattern": "^190[0-4]-02-29$"});
    assert!(values(schema, 8).iter().all(|date| date == "1904-02-29"));
    let keys = json!({"^(a|ab|c)$": {"const": 1}});
    let schema =
        json!({"type": "object", "patternProperties": keys, "additionalProperties": false});
    for text in texts(&Grammar::JsonSchema(schema), 40) {
        let object: Value = serde_json::from_str(&text).unwrap();
        assert_eq!(object.as_object().unwrap().len(), text.matches(':').count(), "{text}");
    }
}

#[test]
fn the_widest_object_can_be_written() {
    let properties: Value =
        (0..1000).map(|it| (format!("key{it}"), json!({"type": "boolean"}))).collect();
    let found = values(json!({"type": "object", "properties": properties}), 12);
    assert!(found.iter().any(|it| it.as_object().unwrap().len() > 1));
}

#[test]
fn a_tagged_union_is_a_one_of() {
    let branch =
        |tag| json!({"type": "object", "properties": {"tag": {"const": tag, "default": tag}}});
    let schema = json!({"oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}], "$defs": {"a": branch("a"), "b": branch("b")}});
    let found = values(schema, 20);
    assert!(found.iter().all(|it| *it == json!({"tag": "a"}) || *it == json!({"tag": "b"})));
}

#[test]
fn the_forms_that_pydantic_and_zod_write_are_supported() {
    let names = json!({"$ref": "#/$defs/Colour"});
    let schema = json!({
        "type": "object", "propertyNames": names, "additionalProperties": {"const": 1}, "minProperties": 1, "maxProperties": 1,
        "$defs": {"Colour": {"enum": ["red", "b.ue"], "type": "string", "title": "Colour"}},
    });
    assert!(
        values(schema, 8).iter().all(|it| *it == json!({"red": 1}) || *it == json!({"b.ue": 1}))
    );
    assert_eq!(values(json!({"anyOf": [{"not": {}}, {"const": 1}]}), 3), [1; 3]);
    let pattern = r"^(?!\.)(?!.*\.\.)([a-z\.]*)[a-z]@([a-z]+\.)+[a-z]{2,}$";
    for address in values(json!({"type": "string", "format": "email", "pattern": pattern}), 8) {
        let address = address.as_str().unwrap();
        assert!(address.contains('@') && !address.starts_with('.') && !address.contains(".."));
    }
}

#[test]
fn a_refusal_names_the_keyword_or_the_limit() {
    let nested = (0..40).fold(json!({}), |inner, _| json!({"items": inner}));
    let doubling = (0..40).map(|it| {
        let next = json!({"$ref": format!("#/$defs/{}", it + 1), "type": "object"});
        (it.to_string(), json!({"properties": {"a": next, "b": next}}))
    });
    let doubling: Value = doubling.chain([("40".into(), json!({}))]).collect();
    let schemas = [
        (json!({"properties": {"a": {"uniqueItems": true}}}), "`uniqueItems` at #/properties/a"),
        (json!({"not": {"type": "null"}}), "`not`"),
        (json!({"name": "cat", "schema": {"type": "object"}}), "no keyword"),
        (json!({"propertyNames": {"maxLength": 1}}), "`propertyNames`"),
        (json!({"type": "string", "format": "phone"}), "`format`"),
        (json!({"type": "string", "pattern": "(?=a)"}), "`pattern`"),
        (json!({"type": "string", "pattern": r"a\b"}), "`pattern`"),
        (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "`oneOf`"),
        (json!({"$ref": "other.json"}), "`$ref`"),
        (json!({"minProperties": 2}), "`minProperties`"),
        (json!({"const": 9_007_199_254_740_993_u64}), "`const`"),
        (json!({"multipleOf": 2_147_483_647}), "`multipleOf`"),
        (json!({"type": "text"}), "`type`"),
        (nested, "levels deep"),
        (json!({"$ref": "#/$defs/0", "$defs": doubling}), "parts"),
    ];
    let terminals: String = (0..40).map(|it| format!("T{it}: T{0} T{0}\n", it + 1)).collect();
    let others = [
        (Grammar::Lark(format!("start: T0\n{terminals}T40: \"a\"")), "the terminal"),
        (Grammar::Lark("start: %json {\"if\": {}}".into()), "`if`"),
        (Grammar::Lark("root ::= \"a\"".into()), "GBNF"),
        (Grammar::Regex("(".into()), "unclosed group"),
    ];
    let all = schemas.into_iter().map(|(schema, word)| (Grammar::JsonSchema(schema), word));
    for (grammar, word) in all.chain(others) {
        let Err(Error::Constraint(problem)) = compiler().compile(&grammar) else {
            panic!("{grammar:?}")
        };
        assert!(problem.contains(word), "{problem}");
    }
}

#[test]
fn batches_drafts_and_skipping_ahead_change_no_token() {
    let model = open("builtin/model.gguf");
    let requests: Vec<_> =
        (0..6).map(|seed| options(&Grammar::JsonSchema(record()), seed)).collect();
    // With log-probabilities, every token takes a step of its own.
    let stepwise = requests.iter().cloned().map(|mut options| {
        options.log_probabilities = Some(0);
        generate(&mut session(&model, false, |_| ()), &options).tokens
    });
    let expected: Vec<_> = stepwise.collect();

    for draft in [Draft::Lookup, Draft::Model(model.clone())] {
        let mut drafting =
            session(&model, false, |it| (it.draft, it.draft_tokens) = (Some(draft), Some(3)));
        let found: Vec<_> = requests.iter().map(|it| generate(&mut drafting, it)).collect();
        assert!(found.iter().any(|it| it.drafted_tokens > 0));
        assert!(found.iter().map(|it| &it.tokens).eq(&expected));
    }

    let mut batch = session(&model, false, |_| ());
    let ids: Vec<_> = requests.iter().map(|it| batch.submit("Once upon", it).unwrap()).collect();
    let (mut found, mut steps) = (vec![Vec::new(); ids.len()], 0);
    while !batch.is_idle() {
        steps += 1;
        for (id, event) in batch.step() {
            if let Event::Token(token) = event {
                found[ids.binary_search(&id).unwrap()].push(token.id);
            }
        }
    }
    assert_eq!(found, expected);
    assert!(steps < expected.iter().map(Vec::len).max().unwrap());
}
