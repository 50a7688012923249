//! Commands that are printed for the user to run.

use std::path::Path;

/// Joins the words into a command line, with quotes where a shell needs them.
pub fn command(words: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    Vec::from_iter(words.into_iter().map(|word| quoted(word.as_ref()))).join(" ")
}

/// The path as an argument. One that starts with `-` gets `./` in front, so that it is not read as an option.
pub fn argument(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text.starts_with('-') { format!("./{text}") } else { text.into_owned() }
}

fn quoted(word: &str) -> String {
    if !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "_-./=:,+@".contains(c)) {
        return word.into();
    }
    // A control character must not reach the terminal, so it is written as $'\xNN'. The shlex crate leaves it raw.
    let escape = |c: char| match c {
        '\'' => r"'\''".into(),
        _ if c.is_control() => {
            format!("'$'{}''", String::from_iter(c.to_string().bytes().map(|byte| format!("\\x{byte:02x}"))))
        }
        _ => c.to_string(),
    };
    format!("'{}'", String::from_iter(word.chars().map(escape)))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_shell_reads_each_word_back() {
        let words = ["plain", "", "Ann's $HOME; \"b\" *", "a\x1b[2J\nb\u{9b}", "{\"a\":1}"];
        let script = super::command([&["printf", "%s|"][..], &words].concat());
        assert!(!script.contains(char::is_control));
        let output = std::process::Command::new("bash").args(["-c", &script]).output().unwrap();
        assert_eq!(String::from_utf8(output.stdout).unwrap(), words.join("|") + "|");
    }
}
