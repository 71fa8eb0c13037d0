use tokscope_engine::{ChatTemplate, Message, Result};

fn template(text: &str) -> Result<ChatTemplate> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("chat_template.jinja"), text).unwrap();
    ChatTemplate::open(folder.path())
}

/// On a stack far smaller than any thread's.
fn rendered(text: &str, messages: &[Message]) -> Result<String> {
    let template = template(text)?;
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(128 << 10);
        thread.spawn_scoped(scope, || template.render(messages)).unwrap().join().unwrap()
    })
}

#[track_caller]
fn assert_refused(text: &str, reason: &str) {
    let message = rendered(text, &[Message::new("user", "a")]).map(|it| it.len());
    let message = message.map_or_else(|error| error.to_string(), |len| format!("{len} bytes"));
    assert!(message.contains(reason) && message.contains(".jinja"), "{text:.200}: {message}");
}

fn repeated(start: &str, step: &str) -> String {
    format!(
        "{{% set ns = namespace(s={start}) %}}\
         {{% for i in range(99999) %}}{{% set ns.s = {step} %}}{{% endfor %}}{{{{ ns.s }}}}"
    )
}

#[test]
fn long_chains_in_the_source_are_refused_before_they_are_parsed() {
    for link in ["+1", "~1", "|abs", ".a", "[0]", "()", " and 1", " if 1 else 1", " is odd"] {
        assert_refused(&format!("{{{{ 1{} }}}}", link.repeat(9000)), "operators in one tag");
    }
    for prefix in ["not ", "-", "(", "["] {
        assert_refused(&format!("{{{{ {}1 }}}}", prefix.repeat(9000)), "operators in one tag");
    }
    assert_refused(&format!("{{% if 0 %}}{}{{% endif %}}", "{% elif 0 %}".repeat(9000)), "elif");
    assert_refused(&"{% if 1 %}".repeat(9000), "recursion");
    assert_refused(&format!("{{{{ {} }}}}", "{1:".repeat(9000)), "recursion");
    assert_refused(&"{{ 1 }}".repeat(40_000), "over 262144 bytes");
}

#[test]
fn the_deepest_source_that_is_allowed_renders() {
    let text = format!(
        "{}{{% if 0 %}}{}{{% else %}}{{{{ messages|length{} }}}}{}",
        "{% if 1 %}".repeat(140),
        "{% elif 0 %}".repeat(1000),
        "+1".repeat(499),
        "{% endif %}".repeat(141)
    );
    assert_eq!(rendered(&text, &[]).unwrap(), "499");
}

#[test]
fn comparing_nested_items_is_paid_for() {
    for filter in ["unique", "sort"] {
        assert_refused(&format!("{{{{ range(99999)|batch(1)|{filter}|length }}}}"), "steps");
        let short = format!("{{{{ range(999)|batch(1)|{filter}|length }}}}");
        assert_eq!(rendered(&short, &[]).unwrap(), "999");
    }
}

#[test]
fn a_value_cannot_be_deep_or_hold_itself() {
    for step in ["[ns.s]", "(ns.s,)", "{'a': ns.s}", "dict(a=ns.s)", "ns.s|batch(1)|list"] {
        assert_refused(&repeated("[1]", step), "levels deep");
    }
    assert_refused(&format!("{}{{{{ 1 }}}}", "{% set a = [a] %}".repeat(9000)), "levels deep");
    for step in ["ns", "[ns]", "namespace(s=ns.s)", "loop", "loop.changed(loop)"] {
        assert_refused(&repeated("1", step), "a namespace or a loop");
    }
    // Each of these would wrap the last in another lazy iterator.
    for step in ["ns.s[0:]", "ns.s * 1", "ns.s|reverse", "[] + ns.s"] {
        assert_eq!(rendered(&repeated("[1]", step).replace("99999", "20000"), &[]).unwrap(), "[1]");
    }
}

#[test]
fn a_large_value_is_refused_before_it_is_made() {
    for step in ["[ns.s, ns.s]", "ns.s + ns.s", "ns.s ~ ns.s"] {
        assert_refused(&repeated("['x' * 999]", step), "a value of over 8 MiB");
    }
    for expression in [
        "'a b ' * 7500000",
        "([1] * 99999999) ~ ''",
        "1 in 99999999 * [0]",
        "[s] * 9999",
        "s|replace('a', s)",
        "s.replace('', s)",
        "[s]|map('replace', 'a', s)|first",
        "s|join(s)",
        "s.join(s)",
        "(s * 40)|list",
        "(s * 40).split('a')",
        "s|indent(width=999999999, first=true)",
        "'%999999999s'|format(1)",
        "'{:999999999}'.format(1)",
        "('{0}' * 9999).format(s)",
        "[1]|batch(99999999, 0)",
        "[1]|slice(99999999)",
        "range(9999)|tojson(separators=[s, s])",
        "range(*(s * 40))",
    ] {
        let text = format!("{{% set s = 'a' * 99999 %}}{{{{ {expression} }}}}");
        assert_refused(&text, "a value of over 8 MiB");
    }
    let many: String = (0..20).map(|at| format!("{{% set s{at} = 'a' * 4000000 %}}")).collect();
    assert_refused(&many, "holds over 32 MiB");
}

#[test]
fn output_and_comparisons_count_towards_the_limits() {
    let text = "x".repeat(99_999);
    for body in [
        format!("{{% set a %}}{{% for i in range(9999) %}}{text}{{% endfor %}}{{% endset %}}"),
        "{% for i in range(99999) %}{{ s == t }}{% endfor %}".into(),
        "{% for i in range(99999) %}{{ s[-1] }}{% endfor %}".into(),
    ] {
        let text = format!("{{% set s = 'a' * 999999 %}}{{% set t = s ~ '' %}}{body}");
        assert_refused(&text, "does not end");
    }
}

#[test]
fn long_conversations_render_however_a_template_gathers_them() {
    let gathering = "{% set ns = namespace(all='') %}\
        {% macro turn(m) %}{{ m.role + ':' + m.content.strip() }}{% endmacro %}\
        {% for m in messages %}{% set ns.all = ns.all + turn(m) %}\
        {% if loop.index == messages|length %}{{ ns.all }}{% endif %}{% endfor %}";
    for (count, len) in [(2000, 200), (1, 12 << 20)] {
        let content = "a".repeat(len);
        let text = rendered(gathering, &vec![Message::new("user", &content); count]).unwrap();
        assert!(text == format!("user:{content}").repeat(count));
    }
}
