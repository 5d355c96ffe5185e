# What is installed beside the executable, and CPack's archive and Debian package.

set(shared ${CMAKE_INSTALL_DATADIR}/weft)
install(DIRECTORY ../input ../jobs DESTINATION ${shared} USE_SOURCE_PERMISSIONS)
install(PROGRAMS ../scripts/follow_run.py DESTINATION ${shared}/scripts)
install(DIRECTORY ../docs DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(FILES ../README.md ../CHANGELOG.md DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(FILES completion.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions
        RENAME weft)

set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_CONTACT "The weft project")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_DEPENDS openmpi-bin)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
include(CPack)
