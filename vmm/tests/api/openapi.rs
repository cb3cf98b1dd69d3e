//! Holds `openapi.json` against the server, whose complaints about a body say what it expects.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::harness::Vmm;

static FILE: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../openapi.json")).unwrap());

const BODY_SCHEMA: &str = "/content/application~1json/schema";

fn resolve(schema: &Value) -> &Value {
    let reference = schema["$ref"]
        .as_str()
        .or(schema["allOf"][0]["$ref"].as_str());
    reference.map_or(schema, |name| FILE.pointer(&name[1..]).expect(name))
}

fn strings(list: &Value) -> BTreeSet<&str> {
    let items = list.as_array().into_iter().flatten();
    items.map(|item| item.as_str().unwrap()).collect()
}

fn properties(schema: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let fields = schema["properties"].as_object().into_iter().flatten();
    fields.map(|(name, field)| (name.as_str(), resolve(field)))
}

/// The method, the path and the description of each.
fn operations() -> impl Iterator<Item = (String, &'static str, &'static Value)> {
    let paths = FILE["paths"].as_object().unwrap().iter();
    paths.flat_map(|(path, item)| {
        let methods = ["get", "put", "patch"].into_iter();
        methods.filter_map(move |method| Some((method.to_uppercase(), &**path, item.get(method)?)))
    })
}

fn request_schema(operation: &Value) -> Option<&Value> {
    operation["requestBody"].pointer(BODY_SCHEMA).map(resolve)
}

fn line(method: &str, path: &str) -> String {
    let path = path
        .replace("{drive_id}", "data")
        .replace("{folder_id}", "data")
        .replace("{device_id}", "data");
    format!("{method} {}", path.replace("{iface_id}", "eth0"))
}

/// The names in "unknown field `?`, expected one of `a`, `b` at line 1".
fn expected_names(fault: &str) -> BTreeSet<&str> {
    let list = fault.split_once("expected").map_or("", |(_, list)| list);
    list.split('`').skip(1).step_by(2).collect()
}

/// `complain` gives the server's complaint about a value in the place that `schema` describes.
fn check_request(schema: &Value, complain: &dyn Fn(Value) -> String) {
    let wrong_type = complain(json!(0.5));
    let words: &[&str] = match schema["type"].as_str().unwrap() {
        "string" if schema["enum"].is_array() => {
            let fault = complain(json!("?"));
            return assert_eq!(expected_names(&fault), strings(&schema["enum"]));
        }
        "string" => &["a string", "path string", "IPv4 address"],
        "integer" => &["u16", "u32", "u64"],
        "boolean" => &["a boolean"],
        "array" => {
            return check_request(resolve(&schema["items"]), &|item| complain(json!([item])));
        }
        _ => &["struct", "a map"],
    };
    let names_type = |word| wrong_type.contains(&format!("expected {word}"));
    assert!(words.iter().any(names_type), "{schema}: {wrong_type}");

    if schema["additionalProperties"] == false {
        let fault = complain(json!({"?": 0}));
        let names = properties(schema).map(|(name, _)| name).collect();
        assert_eq!(expected_names(&fault), names, "{fault}");
    }
    for (name, field) in properties(schema) {
        check_request(field, &|value| complain(json!({name: value})));
    }
}

#[test]
fn request_bodies_have_the_described_fields_and_types() {
    let vmm = Vmm::start("");
    for (method, path, operation) in operations() {
        let Some(schema) = request_schema(operation).filter(|it| it["type"].is_string()) else {
            continue;
        };
        let complain = |body: Value| {
            let reply = vmm.request(&line(&method, path), &body.to_string());
            assert_eq!(reply.status, 400, "{method} {path} {body}");
            reply.fault().to_owned()
        };
        check_request(schema, &complain);
        for name in strings(&schema["required"]) {
            let mut body = schema["example"].clone();
            body.as_object_mut().unwrap().remove(name).expect(name);
            assert!(complain(body).contains(name), "{path}: {name}");
        }
    }
}

fn check_reply(schema: &Value, value: &Value) {
    if value.is_null() {
        return assert_eq!(schema["nullable"], true, "{schema}");
    }
    let schema = resolve(schema);
    if schema["type"].is_null() {
        return assert_eq!(schema["example"], *value);
    }
    let kind = match value {
        Value::Object(fields) => {
            for name in strings(&schema["required"]) {
                assert!(fields.contains_key(name), "no {name} in {value}");
            }
            for (name, field) in fields {
                let described = schema["properties"].get(name).expect(name);
                let is_plain_reference = described.get("$ref").is_some();
                check_reply(
                    if is_plain_reference {
                        resolve(described)
                    } else {
                        described
                    },
                    field,
                );
            }
            "object"
        }
        Value::Array(items) => {
            (items.iter()).for_each(|item| check_reply(&schema["items"], item));
            "array"
        }
        Value::String(_) => "string",
        Value::Bool(_) => "boolean",
        _ => "integer",
    };
    assert_eq!(schema["type"], kind, "{value}");
    assert!((schema["enum"].as_array()).is_none_or(|names| names.contains(value)));
}

#[test]
fn examples_work_in_their_phase_and_replies_are_as_described() {
    let vmm = Vmm::start("");
    let (queries, changes): (Vec<_>, Vec<_>) = operations().partition(|(it, ..)| it == "GET");
    for (method, path, operation) in changes.into_iter().chain(queries) {
        let mut example = request_schema(operation).map(|schema| schema["example"].clone());
        let summary = operation["summary"].as_str().unwrap();
        let fault = match (&*method, path) {
            _ if summary.starts_with("After the start") => "before starting",
            (_, "/actions") => "before starting",
            (_, "/snapshot/load") => "has been configured",
            (_, "/network-interfaces/{iface_id}") => {
                // Stops short of making a TAP on this machine.
                example.as_mut().unwrap()["mtu"] = 1.into();
                "mtu is 1"
            }
            (_, "/borrowed-devices/{device_id}") => {
                // An earlier example has added a balloon, or else the file is missing.
                "`data`"
            }
            (_, "/folders/{folder_id}") => "has no server",
            (_, "/mmds/config") => "add that first",
            _ => "",
        };
        let body = example.map(|example| example.to_string());
        let reply = vmm.request(&line(&method, path), &body.unwrap_or_default());
        assert!(reply.fault().contains(fault), "{method} {path}: {reply:?}");
        assert_eq!(reply.status < 300, fault.is_empty(), "{path}: {reply:?}");

        let described = operation["responses"].get(reply.status.to_string());
        match resolve(described.unwrap()).pointer(BODY_SCHEMA) {
            Some(schema) => check_reply(schema, &reply.body),
            None => assert_eq!(reply.body, Value::Null),
        }
    }
}
