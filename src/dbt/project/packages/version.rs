//! Ranges of versions, as dbt writes them.

use std::cmp::Ordering;
use std::fmt;

use semver::Version;

/// Conditions that must all hold. A bare version means exactly that one, unlike in Cargo.
#[derive(Debug, Clone, Default)]
pub(super) struct VersionRange(Vec<Bound>);

#[derive(Debug, Clone)]
struct Bound {
    text: String,
    /// The allowed results of comparing a version with this one.
    orders: &'static [Ordering],
    version: Version,
    /// Whether this is a bare `1.2`, which takes any `1.2.x`.
    any_patch: bool,
}

/// Also reads `1.2`, `v1.2.3` and `1.2.3rc1`.
pub(super) fn parse_version(text: &str) -> Option<Version> {
    let text = text.trim().trim_start_matches('v');
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.');
    let (numbers, rest) = text.split_at(end.unwrap_or(text.len()));
    let padding = ".0".repeat(2usize.saturating_sub(numbers.matches('.').count()));
    let dash = if rest.starts_with(char::is_alphabetic) {
        "-"
    } else {
        ""
    };
    Version::parse(&format!("{numbers}{padding}{dash}{rest}")).ok()
}

impl VersionRange {
    pub fn parse(texts: &[String]) -> Result<Self, String> {
        use Ordering::{Equal, Greater, Less};
        let operators: [(&str, &'static [Ordering]); 5] = [
            (">=", &[Greater, Equal]),
            ("<=", &[Less, Equal]),
            (">", &[Greater]),
            ("<", &[Less]),
            ("=", &[Equal]),
        ];
        let bound = |text: &str| {
            let text = text.trim();
            let mut split = operators.iter();
            let split = split.find_map(|(sign, orders)| Some((text.strip_prefix(sign)?, *orders)));
            let (number, orders) = split.unwrap_or((text, &[Equal]));
            Ok(Bound {
                text: text.to_owned(),
                orders,
                version: parse_version(number).ok_or_else(|| {
                    format!("`{text}` is not a version such as 1.2.3 or a bound such as >=1.2.0")
                })?,
                any_patch: orders == [Equal] && number.matches('.').count() == 1,
            })
        };
        let bounds = texts.iter().flat_map(|text| text.split(',')).map(bound);
        bounds.collect::<Result<_, String>>().map(Self)
    }

    pub fn allows(&self, version: &Version) -> bool {
        self.0.iter().all(|bound| match bound.any_patch {
            true => (version.major, version.minor) == (bound.version.major, bound.version.minor),
            false => bound
                .orders
                .contains(&version.cmp_precedence(&bound.version)),
        })
    }

    pub fn names_a_prerelease(&self) -> bool {
        self.0.iter().any(|bound| !bound.version.pre.is_empty())
    }
}

impl fmt::Display for VersionRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let texts: Vec<_> = self.0.iter().map(|bound| bound.text.as_str()).collect();
        f.write_str(&texts.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bounds_mean_what_they_do_in_dbt() {
        let allows = |range: &str, version| {
            let range = VersionRange::parse(&[range.to_owned()]).unwrap();
            range.allows(&parse_version(version).unwrap())
        };
        assert!(allows(">=1.0.0,<1.10.0", "1.9.9") && !allows(">=1.0.0, <1.10.0", "1.10.0"));
        assert!(allows("1.2.3", "1.2.3") && !allows("1.2.3", "1.2.4"));
        assert!(allows("1.2", "1.2.4") && !allows("1.2", "1.3.0"));
        assert!(allows("<1.0.0", "1.0.0rc1") && allows("=1.0.0-b2", "1.0.0b2"));
        assert!(VersionRange::parse(&["^1.2".to_owned()]).is_err());
    }
}
