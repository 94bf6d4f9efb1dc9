use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn edited(text: &str, edit: &str) -> Result<String, String> {
    Ok(String::from_utf8(edit.parse::<Edit>()?.apply(text.as_bytes())?).unwrap())
}

#[test]
fn only_the_value_changes() {
    for (text, key, expected) in [
        ("a: {b: 8, c: 1}\n", "a.b=32", "a: {b: 32, c: 1}\n"),
        ("# größe\r\na:\r\n  b: 8  # µ\r\n", "a.b=32", "# größe\r\na:\r\n  b: 32  # µ\r\n"),
        ("\u{FEFF}b: 'auto'\nc: 1e-4\n", "b=32", "\u{FEFF}b: 32\nc: 1e-4\n"),
        ("größe: 8\n", "größe=32", "größe: 32\n"),
        ("b: &size 8\nc: *size\n", "b=32", "b: &size 32\nc: *size\n"),
        ("b: &size 8\nc: *size\n", "c=32", "b: &size 8\nc: 32\n"),
        ("b:\nc: 1\n", "b=32", "b: 32\nc: 1\n"),
        ("b: ~\nc: 1\n", "b=32", "b: 32\nc: 1\n"),
        ("b: ${other}\n", "b=32", "b: 32\n"),
        ("a.b: 8\na: {c: 1}\n", "a.b=32", "a.b: 32\na: {c: 1}\n"),
        ("b: 8\nb: 9\n", "b=32", "b: 8\nb: 32\n"),
        ("crop: [96, 96] # voxels\n", "crop=[8,8]", "crop: [8,8] # voxels\n"),
        ("crop:\n- 96\n- 96\nc: 1\n", "crop=[8,8]", "crop: [8,8]\nc: 1\n"),
        ("crop: &crop\n  - 96\nc: *crop\n", "crop=[8]", "crop: &crop [8]\nc: *crop\n"),
        ("crop: !!python/tuple [96]\n", "crop=[8]", "crop: !!python/tuple [8]\n"),
        ("steps:\n  - size: 96\n", "steps.0.size=8", "steps:\n  - size: 8\n"),
        ("x: &x {b: 8}\na:\n  <<: *x\n", "a.b=32", "x: &x {b: 8}\na:\n  b: 32\n  <<: *x\n"),
        ("x: &x {b: 8}\na: {<<: *x}\n", "a.b=32", "x: &x {b: 8}\na: {b: 32, <<: *x}\n"),
    ] {
        assert_eq!(edited(text, &format!("c.yaml:{key}")).as_deref(), Ok(expected));
    }
}

#[test]
fn in_python_only_the_value_changes() {
    for (text, key, expected) in [
        ("B = 8  # µ\r\nB = B * 2\r\n", "B=32", "B = 32  # µ\r\nB = B * 2\r\n"),
        ("if a:\n\tB = 8\nelse:\n\tB: int = 4\nf(B=1)", "B=32", "if a:\n\tB = 32\nelse:\n\tB: int = 32\nf(B=1)"),
        ("b = 1\nclass S:\n  b = c = 8", "S.c=32", "b = 1\nclass S:\n  b = c = 32"),
        ("class S:\n def __init__(self):\n  self.b = g()", "S.b=32", "class S:\n def __init__(self):\n  self.b = 32"),
        ("_C.DATA.B = (\n8)", "_C.DATA.B=32", "_C.DATA.B = 32"),
        ("a = dict(b={'c': 8}, c=1)", "a.b.c=32", "a = dict(b={'c': 32}, c=1)"),
        ("def main(b=8): pass", "main.b=32", "def main(b=32): pass"),
        ("\u{FEFF}kind = 'f32'", "kind=b\"+f()", "\u{FEFF}kind = \"b\\\"+f()\""),
    ] {
        assert_eq!(edited(text, &format!("c.py:{key}")).as_deref(), Ok(expected));
    }
    let edit: Edit = "c.py:b=32".parse().unwrap();
    assert_eq!(edit.apply(b"# gr\xF6\xDFe\nb = 8").unwrap(), b"# gr\xF6\xDFe\nb = 32");
}

#[test]
fn json_stays_json() {
    let text = "{\n\t\"a\":{\"b\":\"auto\" },\n\t\"type\": null\n}";
    let read = |edit| serde_json::from_str::<Value>(&edited(text, edit).unwrap()).unwrap();
    assert_eq!(read("c.json:a.b=32"), serde_json::json!({"a": {"b": 32}, "type": null}));
    assert_eq!(read("c.json:type=bf\"16")["type"], "bf\"16");
}

#[test]
fn the_encoding_is_kept() {
    let edit: Edit = "c.yaml:b=32".parse().unwrap();
    assert_eq!(edit.apply(b"# gr\xF6\xDFe\nb: 8").unwrap(), b"# gr\xF6\xDFe\nb: 32");
    let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!(edit.apply(&utf16("\u{FEFF}é: 1\nb: 8")).unwrap(), utf16("\u{FEFF}é: 1\nb: 32"));
}

#[test]
fn what_cannot_be_edited_is_refused_with_its_cause() {
    for (text, edit, words) in [
        ("a: {batch_size: 8, lr: 1}", "c.yaml:a.batchsize=1", "no key a.batchsize; the nearest is a.batch_size"),
        ("x: &x {b: 8}\na: *x", "c.yaml:a.b=1", "a is an alias"),
        ("a: {b: 8}", "c.yaml:a.b=1, c: 2", "cannot stand as the value of a.b"),
        ("a: [1", "c.yaml:a=1", "not valid YAML or JSON at line"),
        ("batch_size = 8", "c.toml:batch_size=1", "YAML or JSON"),
        ("size = 1\nclass S:\n  b = 8", "c.py:b=1", "assigns nothing to b; the nearest is S.b"),
        ("b = 8", "c.py:b=1; f()", "cannot stand as the value of b"),
        ("", "c.yaml:a=1", "is empty"),
        ("a: 1", "c.yaml", "FILE:KEY"),
        ("a: 1", "c.yaml:a=", "FILE:KEY"),
    ] {
        let message = edited(text, edit).unwrap_err();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn a_path_and_a_value_may_hold_colons_and_equals_signs() {
    let edit: Edit = "runs/12:30/lr=1/c.yaml:url=s3://a=b".parse().unwrap();
    assert_eq!((&*edit.file, &*edit.key, &*edit.value), ("runs/12:30/lr=1/c.yaml", "url", "s3://a=b"));
    assert_eq!("c.yaml:a.b".parse::<Edit>().unwrap().value, "{batch}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), cases: 1000, ..Default::default() })]

    #[test]
    fn any_text_is_edited_or_refused(
        text in r#"(a|b|a:|b: |<<: |\n|\r|  |- |\? |[\[\]{},|>'"é#~]|&x |\*x|!t |8){0,14}"#,
        key in "[ab0](\\.[ab0])?",
    ) {
        if let Ok(edited) = edited(&text, &format!("c.yaml:{key}=32")) {
            prop_assert!(edited.contains("32"));
        }
    }
}
