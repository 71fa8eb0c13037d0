//! llama-bench's output, in the states that it reaches `report` in.

use serde_json::{Value, json};

use crate::support::{Sandbox, fixture, merged};

fn output(format: &str) -> String {
    std::fs::read_to_string(fixture(&format!("results/llama-bench.{format}"))).unwrap()
}

/// The rows, and what was said about them.
fn import(contents: impl AsRef<[u8]>) -> (Vec<Value>, String) {
    let sandbox = Sandbox::new();
    sandbox.write("input", contents);
    let log = sandbox.run_line("report input -o out").with_status(0).errors;
    (sandbox.rows("out"), log)
}

#[test]
fn cut_and_appended_runs_keep_their_finished_tests() {
    for format in ["json", "jsonl", "csv"] {
        let whole = output(format);
        let other = whole.replace("SmolLM2", "other");
        let cut = &whole[..whole.rfind("SmolLM2").unwrap()];
        for (text, count, is_cut) in [
            (cut.into(), 2, true),
            (whole.clone() + &other, 4, false),
            (cut.to_owned() + &other, 4, true),
        ] {
            let (rows, log) = import(text);
            assert_eq!((rows.len(), log.contains("cut short")), (count, is_cut), "{format}: {log}");
        }
    }
    let text = output("jsonl") + "{\"build_commit\": \"é";
    assert_eq!(import(&text.as_bytes()[..text.len() - 1]).0.len(), 2);
    let (rows, log) = import(format!("ggml_vulkan: [0] = x\n{}main: error\n", output("json")));
    assert!(rows.len() == 2 && log.contains("line 1 and 1 more: text that is not a test"), "{log}");
}

#[test]
fn a_later_build_may_append_other_columns() {
    let later =
        "build_commit,avg_ts,n_threads,n_gen,n_prompt\n\"abc\",\"7.5\",\"3\",\"64\",\"0\"\n";
    let (rows, _) = import(output("csv") + later);
    assert_eq!(
        json!([rows[2]["tok_s"], rows[2]["threads"], rows[2]["tokens"]]),
        json!([7.5, 3, 64])
    );
}

#[test]
fn a_spreadsheets_copy_reads_as_the_original() {
    let original = output("csv");
    let (expected, _) = import(&original);
    let unquoted = original.replace('"', "").replace(",0,1,auto", ",FALSE,TRUE,auto");
    let semicolons = unquoted.replace(',', ";").replace('.', ",").replace(",gguf", ".gguf");
    let tabs = unquoted.replace(',', "\t");
    let utf_16 = format!("\u{feff}{tabs}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for copy in [
        format!("\u{feff}sep=;\n{semicolons};;;\n").replace('\n', "\r\n").into_bytes(),
        semicolons.replace("134515008", "134.515.008").replace(";2048;", ";2.048;").into(),
        tabs.clone().into(),
        utf_16,
    ] {
        let (rows, log) = import(copy);
        assert_eq!(rows, expected);
        assert_eq!(log.matches("warning").count(), 1, "{log}");
    }
}

#[test]
fn mixed_formats_and_values_that_are_no_numbers_are_named() {
    let sandbox = Sandbox::new();
    let header = "n_threads,n_prompt,n_gen,avg_ts,stddev_ts\n";
    assert_eq!(import(format!("{header}4,16,0,9.5,-nan\n")).0[0]["tok_s"], 9.5);
    for (text, complaint) in [
        (format!("{header}4,16,0,nan,0\n"), "avg_ts"),
        (output("csv") + &output("json"), "mixes JSON and CSV"),
        (output("jsonl") + &output("csv"), "mixes JSON and CSV"),
    ] {
        sandbox.write("input", text);
        sandbox.run_line("report input -o out").refused_for(complaint);
    }
}

#[test]
fn a_number_that_could_be_misread_is_named() {
    let sandbox = Sandbox::new();
    for (row, complaint) in [
        ("4;16;0;;1,234", "line 2: avg_ts: 1,234 is ambiguous: it may be 1234 or 1.234"),
        ("4;16;0;46040614;350.020.585", "avg_ns gives 347.5 tokens a second"),
        ("4;16;0;46040614;350020585", "avg_ns gives 347.5 tokens a second"),
        ("4;16;0;1;350;02", "found 6 values under 5 names"),
    ] {
        sandbox.write("input", format!("n_threads;n_prompt;n_gen;avg_ns;avg_ts\n{row}\n"));
        sandbox.run_line("report input -o out").refused_for(complaint);
    }
}

#[test]
fn a_gpus_speed_is_never_taken_for_the_cpus() {
    let test = |speed: f64, more: Value| {
        let test = json!({"cpu_info": "cpu", "model_filename": "m.gguf", "model_type": "Q4_0",
            "n_prompt": 0, "n_gen": 8, "n_threads": 1, "avg_ts": speed, "n_gpu_layers": 99});
        merged(test, more)
    };
    let prompt = |devices| json!({"gpu_info": "RTX", "n_gpu_layers": 0, "n_prompt": 512, "n_gen": 0, "devices": devices});
    let tests = [
        test(11.0, json!({"backends": "BLAS"})),
        test(12.0, json!({"gpu_info": "RTX", "n_gpu_layers": 0})),
        test(13.0, prompt("none")),
        test(777.0, json!({"gpu_info": "RTX"})),
        test(888.0, prompt("auto")),
        test(555.0, json!({"backends": "Metal,BLAS"})),
        test(666.0, json!({"metal": true})),
    ];
    let sandbox = Sandbox::new();
    sandbox.write("input", json!(tests).to_string());
    sandbox.run_line("report input -o out").with_status(0);
    let gpus: Value = sandbox.rows("out").iter().map(|row| row["gpu"].clone()).collect();
    assert_eq!(gpus, json!([null, null, null, "RTX", "RTX", "Metal", "Metal"]));
    let devices = sandbox.read("out/devices.csv");
    for line in
        ["cpu,m.gguf,Q4_0,llama.cpp,13.0,1,12.0,", "cpu,m.gguf,Q4_0,llama.cpp (GPU),888,1,777,"]
    {
        assert!(devices.contains(line), "{devices}");
    }
    assert!(sandbox.read("out/decode.svg").contains("Q4_0 (GPU)"));
}

#[test]
fn control_characters_in_names_break_no_file() {
    let name = "a\0\x1b[2J\n\r\u{85}\u{202e}\u{fffe}\u{ffff}z";
    let row = |status: &str, threads: usize| {
        json!({"engine": "tokscope", "board": name, "model": name, "quant": name, "threads": threads,
            "phase": "decode", "tokens": 8, "depth": 0, "status": status, "tok_s": 5.0,
            "machine": name, "warnings": [name]})
    };
    let rows = [row("ok", 1), row("ok", 2), row(name, 3)];
    let sandbox = Sandbox::new();
    sandbox.write("input", json!({"version": 1, "command": name, "rows": rows}).to_string());
    let finished = sandbox.run_line("report input -o out").with_status(0);
    let files = [
        "index.html",
        "results.md",
        "results.csv",
        "devices.csv",
        "decode.svg",
        "decode-by-threads.svg",
    ];
    for text in files.map(|file| sandbox.read(&format!("out/{file}"))).iter().chain([&finished.out])
    {
        assert!(!text.contains(|c| !"az[2J\n".contains(c) && name.contains(c)), "{text}");
        assert!(text.contains("u{ffff}z") && !text.contains("2J\n"), "{text}");
    }
    assert_eq!(sandbox.rows("out")[0]["model"], name);
}

#[test]
fn a_large_report_says_what_its_tables_and_plots_leave_out() {
    let test = |index: usize| {
        let (model, depth) = if index < 100 { (0, index) } else { (index, 0) };
        format!("m{model},1,0,8,{depth},{}\n", 2000 - index)
    };
    let header = "model_filename,n_threads,n_prompt,n_gen,n_depth,avg_ts\n";
    let sandbox = Sandbox::new();
    sandbox.write("input", header.to_owned() + &String::from_iter((0..1200).map(test)));
    let terminal = sandbox.run_line("report input -o out").with_status(0).out;
    assert!(terminal.contains("200 of 1200 rows") && terminal.lines().count() < 210);
    for (file, note) in [
        ("results.md", "1000 of 1200 rows"),
        ("index.html", "1000 of 1101 rows"),
        ("decode.svg", "120 of 1101 bars"),
        ("decode-by-depth.svg", "64 of 100 points"),
    ] {
        assert!(sandbox.read(&format!("out/{file}")).contains(note), "{file}");
    }
    let lines =
        ["results", "devices"].map(|name| sandbox.read(&format!("out/{name}.csv")).lines().count());
    assert_eq!((lines, sandbox.rows("out").len()), ([1201, 1102], 1200));
}
