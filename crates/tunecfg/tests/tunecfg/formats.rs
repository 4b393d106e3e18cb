use serde::{Deserialize, Serialize};
use tiletune_tunecfg::{ConfigFile, Engine, Entry, Format, Section};

use crate::tile;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Config {
    tile: u32,
    prefetch: bool,
}

#[test]
fn a_version_1_native_file_opens() {
    let sample = include_str!("samples/native-v1.json");
    let file = ConfigFile::parse(sample).unwrap();
    assert_eq!(file.format(), Format::Native);
    let table = file.table(None).unwrap().to_typed::<Config>().unwrap();
    assert_eq!(table.lookup(200), Some(&Config { tile: 64, prefetch: false }));
    assert_eq!(file.to_string(), sample);
}

#[test]
fn a_newer_version_is_refused_by_name() {
    let error = ConfigFile::parse(r#"{"tables": [], "format_version": 2}"#).unwrap_err();
    assert!(error.to_string().starts_with("format_version 2 is newer than version 1"), "{error}");
}

#[test]
fn a_flat_file_is_written_ascending_with_its_triton_version_first() {
    let file = ConfigFile::parse(r#"{"16": {"z": 1, "a": "x"}, "2": {}, "triton_version": "3.6.0"}"#).unwrap();
    assert!(!file.table(None).unwrap().is_ascending());
    assert_eq!(file.triton_version(), Some("3.6.0"));
    let text = "{\n    \"triton_version\": \"3.6.0\",\n    \"2\": {},\n    \"16\": {\n        \"z\": 1,\n        \"a\": \"x\"\n    }\n}\n";
    assert_eq!(file.to_string(), text);
}

#[test]
fn a_mot_file_keeps_other_shapes_and_does_not_repeat_comments() {
    let mut file = ConfigFile::parse(r#"{"8_4": {"1": {}, "_comment": "a"}, "2_2": {"7": {}}}"#).unwrap();
    for comment in ["é", "a", "é"] {
        file.table_mut(Some(&Section::new(8, 4).with_comment(comment))).unwrap().merge([], [(1, tile(1))]);
    }
    let text = "{\n  \"8_4\": {\n    \"_comment\": \"a / \\u00e9\",\n    \"1\": {}\n  },\n  \"2_2\": {\n    \"7\": {}\n  }\n}\n";
    assert_eq!(file.to_string(), text);
    assert_eq!(ConfigFile::parse(text).unwrap(), file);
    assert!(file.table(Some(&Section::new(4, 8))).is_none() && file.table(None).is_none());
    assert!(file.table_mut(None).is_err());
}

#[test]
fn entries_convert_to_and_from_the_callers_type() {
    let config = Config { tile: 8, prefetch: true };
    let entry = Entry::from_typed(&config).unwrap().with("extra", "kept");
    assert_eq!(entry.to_string(), r#"{"tile":8,"prefetch":true,"extra":"kept"}"#);
    assert_eq!(entry.to_typed::<Config>().unwrap(), config);
    assert!(entry.without("tile").to_typed::<Config>().unwrap_err().to_string().contains("missing field `tile`"));
    assert!(Entry::from_typed(&3).is_err());
}

#[test]
fn engines_have_one_spelling_everywhere() {
    for &engine in Engine::ALL {
        assert_eq!(engine.to_string().parse::<Engine>().unwrap(), engine);
        assert_eq!(serde_json::to_value(engine).unwrap(), engine.as_str());
    }
    assert!("sglnag".parse::<Engine>().unwrap_err().to_string().contains("did you mean sglang?"));
}

#[test]
fn a_nested_file_gives_every_shape_every_batch_size() {
    let mut file = ConfigFile::parse(r#"{"2": {"1": {"8": {"64": {"16": {"block_m": "32"}}}}}}"#).unwrap();
    assert_eq!((file.format(), file.quirks().len()), (Format::Nested, 1));
    file.table_mut(Some(&Section::of_lora(2, 1, 128, 16))).unwrap().merge([(1, Entry::new().with("block_m", 16))], []);
    assert!(file.table_mut(Some(&Section::new(128, 16))).is_err() && file.table_mut(None).is_err());
    let shapes = r#"{"64":{"16":{"block_m":32}},"128":{"16":{"block_m":16}}}"#;
    let text: String = file.to_string().split_whitespace().collect();
    assert_eq!(text, format!(r#"{{"2":{{"1":{{"1":{shapes},"8":{shapes}}}}}}}"#));
    assert_eq!(ConfigFile::parse(&text).unwrap().to_string(), file.to_string());
}

#[test]
fn a_nested_file_that_ends_early_is_refused_by_line() {
    for (inner, words) in
        [("{}", "keyed by a size N"), (r#"{"block_m": 1}"#, "is not a size N"), (r#"{"1": 2}"#, "parameters")]
    {
        let error = ConfigFile::parse(format!("{{\"2\": {{\"1\": {{\"8\": {{\n\"64\": {inner}}}}}}}}}"))
            .unwrap_err()
            .to_string();
        assert!(error.contains(words) && error.contains("line 2"), "{error}");
    }
}
