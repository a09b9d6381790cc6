//! Puts the page's data, code and style into one HTML file.

use serde_json::{Map, Value, json};

macro_rules! modules {
    ($($name:literal)*) => { [$(($name, include_str!(concat!("../../../web/src/", $name, ".js")))),*] };
}

/// The name and the code of each JavaScript module.
const MODULES: &[(&str, &str)] = &modules!(
    "details" "devices" "dom" "graph" "main" "memory" "selection" "shards" "source" "summary" "timeline" "topology" "units"
);
const STYLE: &str = include_str!("../../../web/src/style.css");
const TEMPLATE: &str = include_str!("../../../web/src/page.html");

pub(super) fn fill(data: &Value) -> String {
    let page = TEMPLATE.replacen("/* style */", STYLE, 1).replacen("\"modules\"", &script_safe(&import_map()), 1);
    let (before, after) = page.rsplit_once("\"data\"").expect("the template has a place for the data");
    [before, &script_safe(data), after].concat()
}

/// Every module as a data URL. Such a module has no folder for its imports to be relative to, so the map names them all.
fn import_map() -> Value {
    let mut imports = Map::new();
    for (name, code) in MODULES {
        let code = code.replace("from \"./", "from \"");
        let encoded = code.replace('%', "%25").replace('#', "%23").replace('\n', "%0A");
        imports.insert(format!("{name}.js"), format!("data:text/javascript;charset=utf-8,{encoded}").into());
    }
    json!({ "imports": imports })
}

/// JSON in which nothing can end the script element that holds it.
fn script_safe(value: &Value) -> String {
    value.to_string().replace('<', "\\u003c")
}
