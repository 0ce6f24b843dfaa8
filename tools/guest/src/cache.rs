//! The folder that keeps what was downloaded and built.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use crate::error::At;
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub(crate) struct Cache {
    pub(crate) folder: PathBuf,
}

impl Cache {
    /// `$EHCA_CACHE`, or `ehca` in the user's cache folder.
    pub(crate) fn of_user() -> Result<Self> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let folder = variable("EHCA_CACHE")
            .map(PathBuf::from)
            .or_else(|| variable("XDG_CACHE_HOME").map(|dir| Path::new(&dir).join("ehca")))
            .or_else(|| std::env::home_dir().map(|dir| dir.join(".cache/ehca")))
            .ok_or_else(|| Error::Invalid("no home folder: set EHCA_CACHE".into()))?;
        Self::open(&folder.join("guest"))
    }

    fn open(folder: &Path) -> Result<Self> {
        let folder = path_for_make(folder, "set EHCA_CACHE to")?;
        fs::create_dir_all(&folder).at(&folder)?;
        Ok(Self { folder })
    }

    /// The folder that `make` fills from `recipe`. It is made once, however many processes ask,
    /// and an interrupted attempt is never taken for a whole one.
    pub(crate) fn entry(
        &self,
        name: &str,
        recipe: impl Hash,
        make: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let mut hasher = DefaultHasher::new();
        recipe.hash(&mut hasher);
        let name = format!("{name}-{:08x}", hasher.finish() as u32);
        let [whole, partial, lock] =
            ["", ".partial", ".lock"].map(|suffix| self.folder.join(format!("{name}{suffix}")));
        let held = File::create(&lock).at(&lock)?;
        held.lock().at(&lock)?;
        if !whole.exists() {
            if partial.exists() {
                fs::remove_dir_all(&partial).at(&partial)?;
            }
            fs::create_dir(&partial).at(&partial)?;
            make(&partial)?;
            fs::rename(&partial, &whole).at(&whole)?;
        }
        Ok(whole)
    }
}

/// Makes a path absolute, and refuses one that would need quotes: the kernel's makefiles, library
/// paths and apt's settings cannot quote. `advice` starts the error's remedy, as in "move it to".
pub(crate) fn path_for_make(folder: &Path, advice: &str) -> Result<PathBuf> {
    let plain = |c: char| c.is_alphanumeric() || "/._-+@".contains(c);
    let folder = std::path::absolute(folder).at(folder)?;
    if !folder.to_str().is_some_and(|path| path.chars().all(plain)) {
        return Err(Error::Invalid(format!(
            "a kernel module cannot be built under {}: {advice} a path of letters, digits and /._-+@",
            folder.display()
        )));
    }
    Ok(folder)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tool::write;

    #[test]
    fn an_entry_is_made_once_for_each_recipe_and_never_kept_half_made() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::open(folder.path()).unwrap();
        let interrupted = cache.entry("tree", 1, |dir| {
            write(dir.join("half"), "")?;
            Err(Error::Invalid("no network".into()))
        });
        assert!(interrupted.is_err());

        let first = cache.entry("tree", 1, |dir| write(dir.join("whole"), ""));
        let first = first.unwrap();
        assert!(first.join("whole").exists() && !first.join("half").exists());
        assert_eq!(cache.entry("tree", 1, |_| unreachable!()).unwrap(), first);
        assert_ne!(cache.entry("tree", 2, |_| Ok(())).unwrap(), first);
    }

    #[test]
    fn a_path_that_make_cannot_take_is_refused_by_name() {
        let error = Cache::open(Path::new("/tmp/my cache")).unwrap_err();
        assert!(error.to_string().contains("EHCA_CACHE"), "{error}");
    }
}
