//! The modules of the client's crates import each other one way only. The compiler holds that
//! between crates, but not within one.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

type Imports = BTreeMap<String, BTreeSet<String>>;

fn code_in(path: &Path) -> String {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| code_in(&entry.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    text.lines().filter(|line| !line.trim_start().starts_with("//")).collect()
}

/// The names that follow `prefix` in `code`, alone or in braces.
fn names_after<'a>(code: &'a str, prefix: &'a str) -> impl Iterator<Item = String> + 'a {
    let first_word = |path: &str| {
        path.trim_start().chars().take_while(|&c| c.is_alphanumeric() || c == '_').collect()
    };
    let paths = code.split(prefix).skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split('}').next().unwrap().split(',').collect(),
        None => vec![rest],
    });
    paths.map(first_word).filter(|name: &String| !name.is_empty())
}

/// For each top-level module of a crate, the names that it takes from the rest of the crate.
fn imports_of(directory: &str) -> Imports {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(directory)).unwrap();
    let modules = entries.map(|entry| entry.unwrap().path()).filter(|it| !it.ends_with("lib.rs"));
    let imports = modules.map(|path| {
        let code = code_in(&path);
        let mut names: BTreeSet<_> = names_after(&code, "crate::").collect();
        if path.is_file() {
            names.extend(names_after(&code, "super::"));
        }
        let module = path.file_stem().unwrap().to_string_lossy().into_owned();
        names.remove(&module);
        (module, names)
    });
    imports.collect()
}

/// Removes the modules that import nothing that is left, until no more can be removed.
fn left_by_cycles(mut imports: Imports) -> Imports {
    let is_leaf = |imports: &Imports, name: &String| {
        imports[name].iter().all(|imported| !imports.contains_key(imported))
    };
    while let Some(leaf) = imports.keys().find(|name| is_leaf(&imports, name)).cloned() {
        imports.remove(&leaf);
    }
    imports
}

#[test]
fn no_module_imports_itself_through_others() {
    for directory in ["core/src", "c/src"] {
        let imports = imports_of(directory);
        assert!(imports.values().any(|names| !names.is_empty()), "no imports in {directory}");
        // An import through one of the root's re-exports would hide which module it comes from.
        for (module, names) in &imports {
            for name in names {
                assert!(imports.contains_key(name), "{module} must import {name} from its module");
            }
        }
        assert_eq!(left_by_cycles(imports), Imports::new(), "{directory} has a cycle among these");
    }
}
