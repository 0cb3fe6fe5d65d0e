//! Settings come from a file, then the environment, then flags, and the last one wins.
//!
//! The lower layers are turned into flags and put before the real ones, so every value goes
//! through the same parser.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use clap::parser::ValueSource;
use clap::{Arg, Command, Parser};
use figment::providers::{Env, Format, Toml, Yaml};
use serde_json::Value;

use crate::files::read_text;

const PREFIX: &str = "LOCKSTEP_";

pub struct Parsed<T> {
    pub settings: T,
    /// The names of the settings that were not left at their defaults.
    pub given: Vec<String>,
}

/// The first of `words` is the command's name. Prints and exits for `--help` and `--version`.
pub fn parse<T: Parser>(words: impl IntoIterator<Item = OsString>) -> Result<Parsed<T>> {
    let environment =
        Env::prefixed(PREFIX).iter().map(|(key, value)| (key.to_string(), value)).collect();
    parse_from(words.into_iter().collect(), environment)
}

pub(super) fn parse_from<T: Parser>(
    mut words: Vec<OsString>,
    environment: BTreeMap<String, String>,
) -> Result<Parsed<T>> {
    let mut command =
        T::command().infer_long_args(true).args_override_self(true).allow_negative_numbers(true);
    command.build();
    let flags = command.clone().ignore_errors(true).try_get_matches_from(&words).ok();
    let file = flags.and_then(|flags| flags.get_one::<PathBuf>("config").cloned());

    let mut lower = BTreeMap::new();
    if let Some(path) = file.or_else(|| environment.get("config").map(PathBuf::from)) {
        lower = read_file(&command, &path).with_context(|| path.display().to_string())?;
    }
    for (key, value) in &environment {
        if let Some(arg) = find(&command, key) {
            let flag = as_flag(arg, value).with_context(|| variable(key))?;
            lower.insert(arg.get_id().to_string(), flag);
        } else if let name = nearest(&command, key)
            && strsim::damerau_levenshtein(&variable(key), &variable(name)) <= 1 + name.len() / 10
        {
            // Only a near miss is a mistake: the environment also serves other programs.
            bail!("there is no setting {}; did you mean {}?", variable(key), variable(name));
        }
    }
    words.splice(1..1, lower.into_values().flatten().map(OsString::from));

    let matches = command.try_get_matches_from(words).map_err(explain)?;
    let given = matches.ids().map(ToString::to_string);
    let given = given.filter(|id| matches.value_source(id) == Some(ValueSource::CommandLine));
    Ok(Parsed { settings: T::from_arg_matches(&matches).map_err(explain)?, given: given.collect() })
}

/// Each setting's flag, or none for a switch that is off.
fn read_file(command: &Command, path: &Path) -> Result<BTreeMap<String, Option<String>>> {
    let text = read_text(path)?;
    // No complaint may quote the file, which can hold the API key.
    let document: Value = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("toml") => Toml::from_str(&text).map_err(|error| {
            let before = &text[..error.span().map_or(0, |span| span.start)];
            anyhow!("line {}: {}", before.split('\n').count(), error.message())
        })?,
        Some("yaml" | "yml") => Yaml::from_str(&text)?,
        _ => bail!("the name of a settings file must end in .toml, .yaml or .yml"),
    };
    let entries: Option<BTreeMap<String, Value>> =
        serde_json::from_value(document).ok().context("expected settings by name")?;
    let entry = |(key, value): (String, Value)| {
        let Some(arg) = find(command, &key) else {
            bail!("there is no setting {key:?}; did you mean {:?}?", nearest(command, &key));
        };
        let flag = match value {
            Value::Null => Ok(None),
            Value::String(text) => as_flag(arg, &text),
            Value::Bool(_) | Value::Number(_) => as_flag(arg, &value.to_string()),
            Value::Array(items) if takes_many(arg) => match items.is_empty() {
                true => Ok(None),
                false => as_flag(arg, &Value::Array(items).to_string()),
            },
            Value::Array(_) | Value::Object(_) => Err(anyhow!("expected a single value")),
        };
        Ok((arg.get_id().to_string(), flag.context(key)?))
    };
    entries.into_iter().flatten().map(entry).collect()
}

fn settings(command: &Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().filter(|arg| !matches!(arg.get_id().as_str(), "help" | "version"))
}

fn find<'a>(command: &'a Command, key: &str) -> Option<&'a Arg> {
    let name = key.replace('_', "-");
    settings(command).find(|arg| {
        arg.get_long() == Some(&name)
            || arg.get_all_aliases().is_some_and(|all| all.contains(&&*name))
    })
}

fn nearest<'a>(command: &'a Command, key: &str) -> &'a str {
    let likeness = |name: &&str| (strsim::jaro(&key.replace('_', "-"), name) * 1e3) as u32;
    settings(command).filter_map(Arg::get_long).max_by_key(likeness).unwrap_or_default()
}

fn variable(key: &str) -> String {
    PREFIX.to_owned() + &key.replace('-', "_").to_uppercase()
}

fn takes_many(arg: &Arg) -> bool {
    arg.get_num_args().is_some_and(|range| range.max_values() > 1)
}

fn as_flag(arg: &Arg, value: &str) -> Result<Option<String>> {
    let flag = format!("--{}", arg.get_long().unwrap_or_default());
    if arg.get_action().takes_values() {
        return Ok(Some(format!("{flag}={value}")));
    }
    match &*value.to_lowercase() {
        "true" | "yes" | "on" | "1" => Ok(Some(flag)),
        "false" | "no" | "off" | "0" | "" => Ok(None),
        _ => bail!("expected true or false, not {value:?}"),
    }
}

/// Keeps clap's cause and its suggestion, without the usage text.
fn explain(error: clap::Error) -> anyhow::Error {
    if !error.use_stderr() {
        error.exit();
    }
    let text = error.to_string();
    let parts = text.trim_start_matches("error: ").split("\n\n").map(str::trim);
    let parts = parts.filter(|part| !part.starts_with("Usage:") && !part.starts_with("For more"));
    anyhow!(parts.collect::<Vec<_>>().join("; "))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::{NodeSettings, Settings};

    #[derive(Debug, Parser)]
    struct Flags {
        #[command(flatten)]
        cluster: Settings,
        #[command(flatten)]
        node: NodeSettings,
    }

    fn parse(file: (&str, &str), environment: &[(&str, &str)], flags: &[&str]) -> Result<Settings> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join(file.0);
        std::fs::write(&path, file.1)?;
        let words = [&["router", "--config", path.to_str().unwrap()], flags].concat();
        let environment = environment.iter().map(|&(key, value)| (key.into(), value.into()));
        let words = words.into_iter().map(OsString::from).collect();
        Ok(parse_from::<Flags>(words, environment.collect())?.settings.cluster)
    }

    #[test]
    fn flags_beat_the_environment_which_beats_the_file() {
        let file = "\u{feff}model-path: m\r\ntp: 2\r\nnnodes: 2\r\nport: 1\r\ndisable_radix_cache: true\r\n";
        let environment = [("tp_size", "4"), ("port", "2"), ("disable_radix_cache", "0")];
        let settings =
            parse(("A.YAML", file), &environment, &["--port=3", "--mem-frac", "0.5"]).unwrap();
        assert_eq!((settings.nnodes, settings.tp_size, settings.port), (2, 4, 3));
        assert_eq!((&*settings.model_path, settings.mem_fraction_static), ("m", 0.5));
        assert!(!settings.disable_radix_cache);
    }

    #[test]
    fn the_api_key_is_never_shown_or_shared() {
        let settings = parse(("a.toml", "model = 'm'"), &[], &["--api-key", "-hush"]).unwrap();
        assert_eq!(settings.api_key.as_ref().unwrap().0, "-hush");
        let mut texts = vec![format!("{settings:?}"), serde_json::to_string(&settings).unwrap()];
        for (file, flags) in [
            (("a.toml", "api_key = hush"), &[][..]),
            (("a.toml", "apikey = 'hush'"), &[]),
            (("a.yaml", "api_key:hush"), &[]),
            (("a.yaml", "api_key: 'hush"), &[]),
            (("a.toml", "model = 'm'"), &["--apikey=hush"]),
            (("a.toml", "model = 'm'"), &["--api-key", "hush now"]),
            (("a.toml", "api_key = 'hush'"), &["--tp", "0"]),
        ] {
            let error = parse(file, &[], flags).and_then(|settings| settings.check()).unwrap_err();
            texts.push(format!("{error:#}"));
        }
        assert_eq!(texts.iter().find(|text| text.contains("hush")), None);
    }

    #[test]
    fn a_misspelt_variable_is_refused_and_a_foreign_one_is_not() {
        let with = |key| parse(("a.toml", "model = 'm'"), &[(key, "x")], &[]);
        for key in ["api_kye", "apikey"] {
            assert!(with(key).unwrap_err().to_string().ends_with("did you mean LOCKSTEP_API_KEY?"));
        }
        for key in ["cluster_token", "cpu_isa", "service_host", "home", "version"] {
            assert!(with(key).is_ok(), "{key}");
        }
    }

    #[test]
    fn mistakes_are_named() {
        let error = |file, flags| format!("{:#}", parse(("a.toml", file), &[], flags).unwrap_err());
        assert!(error("modle_path = 'm'", &[]).ends_with(r#"did you mean "model-path"?"#));
        assert!(error("model = 'm'", &["--tp", "-1"]).contains("'-1' for '--tp-size"));
        assert!(error("model = 'm'", &["--prot", "1"]).contains("'--port'"));
        assert!(error("", &[]).contains("--model-path"));
    }
}
