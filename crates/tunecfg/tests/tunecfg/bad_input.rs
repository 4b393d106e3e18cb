use tiletune_tunecfg::ConfigFile;
use tiletune_tunecfg::json::{self, QuirkKind};

const CLEAN: &str =
    "{\n\"1\": {\"BLOCK_SIZE_M\": 64, \"note\": \"é // 1.0, ] NaN \\\"\"},\n\"16\": {\"x\": [0.5, true]}\n}\n";

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn files_as_people_save_them_read_as_clean_ones_and_say_what_was_tolerated() {
    let marked = format!("\u{feff}{CLEAN}");
    let edit = |from, to| CLEAN.replace(from, to).into_bytes();
    let cases = [
        (edit("\n", "\r\n"), None),
        (marked.clone().into_bytes(), Some((QuirkKind::ByteOrderMark, 1))),
        (utf16(&marked, u16::to_le_bytes), Some((QuirkKind::Utf16, 1))),
        (utf16(&marked, u16::to_be_bytes), Some((QuirkKind::Utf16, 1))),
        (utf16(CLEAN, u16::to_le_bytes), Some((QuirkKind::Utf16, 1))),
        (utf16(CLEAN, u16::to_be_bytes), Some((QuirkKind::Utf16, 1))),
        (edit("64", "64.0"), Some((QuirkKind::WholeFloat, 2))),
        (edit("64", "\"64\""), Some((QuirkKind::QuotedNumber, 2))),
        (edit("64", "6.4e1"), Some((QuirkKind::WholeFloat, 2))),
        (edit("\"16\"", "\"16.0\""), Some((QuirkKind::FloatKey, 3))),
        (edit("]}\n", "]},\n"), Some((QuirkKind::TrailingComma, 3))),
        (edit("},\n", "}, // \"tuned\n/* a\nb */"), Some((QuirkKind::Comment, 2))),
    ];
    for (bytes, quirk) in cases {
        let file = ConfigFile::parse(bytes).unwrap();
        assert_eq!(file.table(None), ConfigFile::parse(CLEAN).unwrap().table(None));
        assert_eq!(file.quirks().iter().map(|quirk| (quirk.kind, quirk.line)).collect::<Vec<_>>(), quirk.as_slice());
    }
}

#[test]
fn infinity_is_written_back_as_it_came() {
    let text = "{\n    \"1\": {\n        \"time\": Infinity,\n        \"error\": NaN\n    }\n}\n";
    assert_eq!(ConfigFile::parse(text).unwrap().to_string(), text);
}

#[test]
fn faults_name_their_cause_and_line() {
    let cases: [(&[u8], &str); 14] = [
        (b"```json\n{}\n```", "line 1: a Markdown code fence"),
        (b" \n", "line 1: empty"),
        (b"[]", "line 1: not a config file"),
        (b"{\n\"1\": {", "line 2: not valid JSON: the text ends inside an object"),
        (b"{,}", "line 1: not valid JSON"),
        (b"{/*\n*/\n\"1\": null}", "line 3: \"1\" must hold an object"),
        (b"{\"1\": {\"a\": \"note\"},\n\"note\": {}}", "line 2: \"note\" is not a batch size"),
        (b"{\n\"-1\": {}}", "line 2: \"-1\" is not a batch size"),
        (b"{\n\"4294967296\": {}}", "line 2: \"4294967296\" is not a batch size"),
        (b"{\"2_2\": {\"1\": {}},\n\"4_4\": {\n\"1\": 0}}", "line 3: \"1\" must hold an object"),
        (b"{\"2_2\": {},\n\"1\": {}}", "line 2: \"1\" is not a shape"),
        (b"{\n\"format_version\": \"1\"}", "line 2: \"format_version\" must be a whole number"),
        (b"{\n\"\xe9\": 1}", "line 2: not UTF-8 or UTF-16"),
        (b"version https://git-lfs.github.com/spec/v1\n", "line 1: a Git LFS pointer"),
    ];
    for (bytes, start) in cases {
        let error = ConfigFile::parse(bytes).unwrap_err().to_string();
        assert!(error.starts_with(start), "{error}");
    }
}

#[test]
fn limits_hold_exactly() {
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    let list = |items: usize| format!("[{}0]", "0,".repeat(items - 1));
    assert!(json::decode(nested(json::MAX_DEPTH).as_bytes()).is_ok());
    assert!(json::decode(list(json::MAX_ITEMS).as_bytes()).is_ok());
    let many_lists = format!("[{}]", vec![list(json::MAX_ITEMS); json::MAX_TOTAL_ITEMS / json::MAX_ITEMS].join(","));
    for text in [nested(json::MAX_DEPTH + 1), list(json::MAX_ITEMS + 1), many_lists, " ".repeat(json::MAX_BYTES + 1)] {
        let error = json::decode(text.as_bytes()).unwrap_err().to_string();
        assert!(error.contains("the limit of"), "{error}");
    }
}

/// Set `FUZZ_ROUNDS` for a longer run.
#[test]
fn mutated_files_are_refused_in_one_line_or_survive_a_round_trip() {
    let seeds = [CLEAN, include_str!("samples/native-v1.json"), r#"{"8_4": {"_comment": "a", "1": {"t": -Infinity}}}"#];
    let pieces = [
        "\"", "\\", "{", "}", "[", "]", ",", ":", "/*", "*/", "//", "\n", "NaN", ".0", "e9", "-", "é", "_", "\0",
        "\\u0031", "9",
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..std::env::var("FUZZ_ROUNDS").map_or(20_000, |rounds| rounds.parse().unwrap()) {
        let seed = rng.choice(seeds).unwrap();
        let mut bytes = if rng.u8(..8) == 0 { utf16(seed, u16::to_le_bytes) } else { seed.into() };
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..=bytes.len());
            let end = bytes.len().min(at + rng.usize(..4));
            bytes.splice(at..end, rng.choice(pieces).unwrap().bytes().take(rng.usize(..8)));
        }
        let text = String::from_utf8_lossy(&bytes);
        match ConfigFile::parse(&bytes) {
            Ok(file) => {
                assert_eq!(ConfigFile::parse(file.to_string()).unwrap().to_string(), file.to_string(), "{text}")
            }
            Err(error) => assert_eq!(error.to_string().lines().count(), 1, "{text}"),
        }
        if serde_json::from_slice::<serde_json::Value>(&bytes).is_ok() {
            assert!(json::decode(&bytes).unwrap().quirks.iter().all(|quirk| !quirk.kind.stops_loader()), "{text}");
        }
    }
}
